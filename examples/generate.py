"""Continues a prompt with plain transformers, and no Shardline: `python examples/generate.py MODEL PROMPT`."""

import sys
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer


def main(folder: str, prompt: str) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=60, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(f"\ntransformers loaded {folder} as {type(model).__name__}, and continues `{prompt}`:")
    print(tokenizer.decode(ids[0], skip_special_tokens=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
