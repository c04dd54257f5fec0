"""Fine-tune SmolLM2-135M on your own text in the Elastic loop. It needs `pip install transformers`.

python examples/finetune_smollm2.py --out tuned [--data book.txt]
trimtab run examples/smollm2.yaml --out runs/smollm2
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import trimtab

IGNORED = -100


def paragraphs(path):
    if path:
        text = path.read_text(encoding="utf-8-sig")
    else:  # the language reference, which ships with Python
        from pydoc_data.topics import topics

        text = "\n\n".join(topics.values())
    return [each.strip() for each in text.split("\n\n") if len(each.split()) >= 8]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, help="a text file; blank lines end its paragraphs")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64, help="the most in one sample")
    args = parser.parse_args()

    gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.getenv("LOCAL_RANK", 0))) if gpu else torch.device("cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

    def collate(texts):
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=args.tokens, return_tensors="pt"
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        return batch

    run = trimtab.join(
        model,
        optimizer,
        paragraphs(args.data),
        global_batch_size=args.batch,
        collate_fn=collate,
        state={"lr": scheduler},
        independent_samples=True,  # with its weight, the loss is a plain mean over tokens
    )
    for step in run.steps(args.steps):
        with step:
            for batch in step.micro_batches():
                with torch.autocast(device.type, torch.bfloat16, enabled=gpu):
                    loss = model(**batch, use_cache=False).loss
                # The loss is a mean over the predicted tokens, so those are its weight.
                step.backward(loss, weight=(batch["labels"][:, 1:] != IGNORED).sum())
            step.commit(max_grad_norm=1.0)
        if step.committed and run.is_leader:
            print(f"step {step.number} loss {step.loss:.4f} gradient norm {step.grad_norm:.2f}")

    weights = run.state_dict()
    if run.is_leader:
        model.save_pretrained(args.out, state_dict=weights)
        tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
