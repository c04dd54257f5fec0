"""Train a small GPT on bytes with Hugging Face's Trainer. It needs transformers and accelerate.

python examples/hugging_face.py --out runs/trainer/model
trimtab run examples/hugging_face.yaml --out runs/trainer
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import trimtab

LENGTH = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", required=True)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    text = "\n".join(topics.values()).encode()  # the language reference, which ships with Python
    rows = torch.tensor(list(text[: len(text) // LENGTH * LENGTH])).view(-1, LENGTH)
    set_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    trainer = Trainer(
        model=LlamaForCausalLM(config),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        args=TrainingArguments(
            args.out,
            max_steps=args.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
            learning_rate=3e-3,
            logging_steps=10,
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        ),
    )
    trimtab.manage_trainer(trainer)  # the one line that is Trimtab's
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
