"""Tiny Qwen-1 and Baichuan models that can train on text."""

import shutil

from safetensors.torch import save_file
from transformers import AutoTokenizer

from .baichuan import stored_tensors
from .jobs import GOLDEN, change_config


def golden_with_tokenizer(folder, name, source):
    """Its own vocabulary is too small for any tokenizer here, so rows repeat."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<reserved_106>", "<reserved_107>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    shutil.copy(GOLDEN / name / "config.json", folder)
    change_config(folder, vocab_size=640)
    tensors = stored_tensors(GOLDEN / name)
    for key in tensors:
        if key.split(".")[-2] in ("wte", "embed_tokens", "lm_head"):
            tensors[key] = tensors[key].repeat(3, 1)[:640].clone()
    save_file(tensors, folder / "model.safetensors")
    return folder
