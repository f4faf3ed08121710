"""A job on random weights and random tokens, as Shardline and its peers are given it on several nodes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

LORA_RANK = 8
LEARNING_RATE = 1e-4

# 17M parameters. As in large models, the head costs less than a layer.
SMALL_LLAMA: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 16,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 1024,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    lora: bool
    rows_per_step: int
    row_tokens: int
    timed_steps: int
    warm_up_steps: int = 1
    dtype: str = "float32"
    on_gpu: bool = False  # otherwise a rank has one thread
    ranks_per_node: int = 1
    shares_cores: bool = False  # otherwise a node on the CPU has one core to itself
    peer_micro_batch_rows: int | None = None  # None: all of a node's rows at once
    zero3_settings: dict[str, int] = field(default_factory=dict)  # beside DeepSpeed's defaults

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.timed_steps

    @property
    def experts(self) -> int:
        return int(self.config.get("num_experts", 0))

    def tokens(self) -> NDArray[np.int64]:
        """By step, row and position. Every contender gets the same."""
        shape = (self.steps, self.rows_per_step, self.row_tokens)
        return np.random.default_rng(0).integers(self.config["vocab_size"], size=shape)

    def __str__(self) -> str:
        shape = f"{self.config['num_hidden_layers']} layers of width {self.config['hidden_size']:,}"
        if self.experts:
            shape += f" with {self.experts} experts"
        return f"{shape}, {self.dtype}, {self.rows_per_step} rows of {self.row_tokens:,} tokens a step"
