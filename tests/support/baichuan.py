"""Baichuan 2 in plain torch, with every score and bias stored. test_families.py holds it to the publisher's figures."""

import json
import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

# As -log2(slope).
SLOPES = {4: [2, 4, 6, 8], 6: [2, 4, 6, 8, 1, 3], 10: [*range(1, 9), 0.5, 1.5]}
SLOPES[40] = [n / 4 for n in range(1, 33)] + [n / 8 for n in range(1, 16, 2)]


def stored_tensors(folder):
    """Of a Hugging Face folder of either format."""
    found = [load_file(path) for path in folder.glob("*model*.safetensors")]
    found += [torch.load(path, weights_only=True) for path in folder.glob("pytorch_model*.bin")]
    return {name: value.clone() for part in found for name, value in part.items()}


def alibi_attention(query, key, value, exponents=None):
    """`[heads, tokens, head size]`."""
    heads, length, size = query.shape
    places = torch.arange(length, device=query.device)
    slopes = 2 ** -torch.tensor(exponents or SLOPES[heads], dtype=torch.float64, device=query.device)
    bias = (slopes[:, None, None] * (places - places[:, None])).masked_fill(places > places[:, None], -math.inf)
    return (query @ key.mT / math.sqrt(size) + bias).softmax(-1).to(value.dtype) @ value


class PlainBaichuan13B:
    """Enough of a transformers model for `plain_trace`."""

    def __init__(self, folder, dtype):
        self.config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
        self.config.get_text_config = lambda: self.config
        self._weights = {name: value.to(dtype) for name, value in stored_tensors(folder).items()}

    def modules(self):
        return []

    def to(self, device):
        self._weights = {name: value.to(device).requires_grad_() for name, value in self._weights.items()}
        return self

    def train(self):
        return self

    def named_parameters(self):
        return self._weights.items()

    def __call__(self, ids, use_cache):
        def norm(module, x):
            return self._weights[f"{module}.weight"] * F.rms_norm(x.float(), x.shape[1:], eps=1e-6).to(x.dtype)

        def linear(module, x):
            return x @ self._weights[f"{module}.weight"].T

        x = F.embedding(ids[0], self._weights["model.embed_tokens.weight"], padding_idx=0)
        for layer in (f"model.layers.{index}." for index in range(self.config.num_hidden_layers)):
            qkv = linear(layer + "self_attn.W_pack", norm(layer + "input_layernorm", x))
            attended = alibi_attention(*qkv.view(len(x), 3, self.config.num_attention_heads, -1).permute(1, 2, 0, 3))
            x = x + linear(layer + "self_attn.o_proj", attended.transpose(0, 1).flatten(1))
            normed = norm(layer + "post_attention_layernorm", x)
            gated = F.silu(linear(layer + "mlp.gate_proj", normed)) * linear(layer + "mlp.up_proj", normed)
            x = x + linear(layer + "mlp.down_proj", gated)
        return SimpleNamespace(logits=(norm("model.norm", x) @ F.normalize(self._weights["lm_head.weight"]).T)[None])
