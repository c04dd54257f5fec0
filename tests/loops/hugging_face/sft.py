"""Tiny SFTTrainers of TRL's. Importing this takes seconds."""

import random

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from tests.loops.hugging_face import recipe

datasets.disable_progress_bars()
trl.SFTTrainer._send_telemetry = lambda self: None

WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(recipe.VOCABULARY - 2))]


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    ends = {"pad_token": "<pad>", "eos_token": "<end>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **ends)


def questions():
    rng = random.Random(0)

    def words():
        return " ".join(rng.choices(WORDS[2:], k=rng.randint(1, 5))) + " "

    return datasets.Dataset.from_list(
        [{"prompt": words(), "completion": words()} for _ in range(72)]
    )


def experts():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": recipe.VOCABULARY}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, **heads, router_aux_loss_coef=1.0)
    return transformers.MixtralForCausalLM(config)


def make(out, model=recipe.llama, lora_dropout=None, callbacks=(), **arguments):
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    defaults = recipe.DEFAULTS | {"bf16": False, "max_length": 16, "max_steps": 3}
    defaults |= {"gradient_accumulation_steps": 1, "pad_to_multiple_of": None}
    lora = None
    if lora_dropout is not None:
        lora = peft.LoraConfig(r=2, lora_dropout=lora_dropout, task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(
        model(),
        trl.SFTConfig(str(out), **defaults | arguments),
        train_dataset=questions(),
        processing_class=tokenizer(),
        peft_config=lora,
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
