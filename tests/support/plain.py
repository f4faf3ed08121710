"""Tiny models, and the plain transformers loop that everything is compared with."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from .engine import ADAM, LEARNING_RATE, MAX_GRAD_NORM, Trace

VOCABULARY = 259  # divides by no number of ranks that the tests use
_TINY = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 4}
HYBRID = {
    "head_dim": 16,
    "full_attention_interval": 3,
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    # DeltaNet's norm meets outputs near zero in so small a model. With the published 1e-6, AdamW's first step amplifies
    # rounding so much that transformers' chunked and recurrent rules then differ by 1e-3 in a gradient.
    "rms_norm_eps": 1e-2,
}
MODELS = {
    "llama": {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 3},
    "llama-mha": {"model_type": "llama", "num_attention_heads": 6, "num_hidden_layers": 7},
    "llama-biases": {
        "model_type": "llama",
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "qwen2-tied": {
        "model_type": "qwen2",
        "hidden_size": 54,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "pad_token_id": 200,
    },
    "qwen2-window": {
        "model_type": "qwen2",
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 2,
    },
    "qwen3": {"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    "qwen3_5": {"model_type": "qwen3_5_text", "num_attention_heads": 6, "num_key_value_heads": 2, **HYBRID},
}


def save_model(folder, kind, deviation=0.1, **changes):
    """Biases and norms are random too: zeros and ones would hide a swap."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{**_TINY, **MODELS[kind], **changes}))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name and bool(parameter.any())), deviation)  # some multiply by 1 + weight
    model.save_pretrained(folder)
    return folder


def load_model(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def plain_trace(folder, steps, device="cpu", dtype=torch.float32, load=load_model):
    """One example at a time, with torch's AdamW and clipping. One of `vision.inputs_of` ends with more inputs."""
    model = load(folder, dtype).to(device).train()
    z_loss_weight = getattr(model.config, "z_loss_weight", 0)
    named = {_plain_name(name): value for name, value in model.named_parameters() if value.requires_grad}
    undecayed = [name for name, value in named.items() if value.ndim == 1 and "A_log" not in name]
    groups = [
        {"params": [value for name, value in named.items() if name not in undecayed]},
        {"params": [named[name] for name in undecayed], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(
        groups, LEARNING_RATE, (ADAM.adam_beta1, ADAM.adam_beta2), ADAM.adam_epsilon, ADAM.weight_decay
    )
    trace = Trace()
    for examples in steps:
        labels_in_step = sum(int((labels != -100).sum()) for _, labels, _ in examples)
        predictions_in_step = sum(len(ids) - 1 for ids, _, _ in examples)
        optimizer.zero_grad()
        trace.losses.append(0.0)
        for example in examples:
            ids, labels = (torch.tensor(values, device=device).long() for values in example[:2])
            more = {
                key: value.to(device) if torch.is_tensor(value) else value for key, value in dict(example[2]).items()
            }
            logits = model(ids[None], use_cache=False, **more).logits[0].float()
            loss = F.cross_entropy(logits[:-1], labels[1:], reduction="sum") / labels_in_step
            if z_loss_weight:
                loss += z_loss_weight * logits[:-1].max(-1).values.square().sum() / predictions_in_step
            if loss.requires_grad:  # not so for text, if only a vision tower trains
                loss.backward()
            trace.losses[-1] += loss.item()
        trace.gradients.append({name: value.grad.float().cpu().clone() for name, value in named.items()})
        trace.grad_norms.append(torch.nn.utils.clip_grad_norm_(named.values(), MAX_GRAD_NORM).item())
        optimizer.step()
    trace.weights = {name: value.detach().float().cpu() for name, value in named.items()}
    return trace


def _plain_name(name):
    name = name.removeprefix("base_model.model.").replace(".language_model", "").replace("model.visual", "visual")
    return name.replace(".modules_to_save", "").replace(".default", "")


def assert_same_training(ours, plain):
    assert min(plain.grad_norms) > MAX_GRAD_NORM, "clipping must be active"
    assert ours.losses == pytest.approx(plain.losses, abs=1e-5, rel=0)
    assert ours.grad_norms == pytest.approx(plain.grad_norms, abs=1e-5, rel=0)
    torch.testing.assert_close(ours.gradients, plain.gradients, atol=1e-5, rtol=0)
    torch.testing.assert_close(ours.weights, plain.weights, atol=2e-4, rtol=0)
