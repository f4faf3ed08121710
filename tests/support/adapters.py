"""Adapters that PEFT makes and loads."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from .plain import load_model


def save_adapter(folder, model, deviation=0.1, **config):
    """B is random too, so that A has a gradient from the first step."""
    torch.manual_seed(1)
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    adapted = get_peft_model(load_model(model), LoraConfig(**options))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=deviation)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def with_adapter(adapter):
    """A `load` for `plain_trace`."""
    return lambda folder, dtype=torch.float32: PeftModel.from_pretrained(
        load_model(folder, dtype), adapter, is_trainable=True
    )
