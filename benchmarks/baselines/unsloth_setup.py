"""Unsloth's models in bf16, with adapters and without recomputation."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file


def import_unsloth() -> Any:
    """Call it before importing transformers, which Unsloth patches."""
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    from unsloth import FastLanguageModel

    return FastLanguageModel


def load_base(folder: str, vocabulary: int, length: int) -> Any:
    """The folder gets a tokenizer, which Unsloth demands."""
    unsloth = import_unsloth()
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"<{number}>": number for number in range(vocabulary)}, "<0>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<1>", pad_token="<2>").save_pretrained(folder)
    options = {"max_seq_length": length, "dtype": torch.bfloat16, "use_gradient_checkpointing": False}
    return unsloth.from_pretrained(folder, load_in_4bit=False, **options)[0]


def random_base(config: Mapping[str, Any], length: int) -> Any:
    """transformers draws the weights that a checkpoint lacks, which spares writing and reading them."""
    os.environ["UNSLOTH_WARN_UNINITIALIZED"] = "0"
    import_unsloth()
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(**config, use_cache=False).save_pretrained(folder)
        norm = torch.ones(config["hidden_size"], dtype=torch.bfloat16)
        save_file({"model.norm.weight": norm}, Path(folder, "model.safetensors"), {"format": "pt"})
        return load_base(folder, config["vocab_size"], length)


def adapted(base: Any, rank: int, targets: Sequence[str], dropout: float = 0.0) -> Any:
    lora = {"r": rank, "lora_alpha": 2 * rank, "lora_dropout": dropout, "target_modules": list(targets)}
    model = import_unsloth().get_peft_model(base, use_gradient_checkpointing=False, **lora).train()
    print(f"{sum(each.numel() for each in model.parameters() if each.requires_grad):,} weights train", flush=True)
    return model
