"""The job that every contender trains with LoRA: all of Llama-3-8B's shape, adapted on every linear module."""

from typing import Any

from harness.jobs import job

CONFIG: dict[str, Any] = job.CONFIG | {"num_hidden_layers": 32}
ROW_TOKENS = 1024
RANK = 8
DROPOUT, RANK_WITH_DROPOUT = 0.05, 16
LEARNING_RATE = 1e-4
KEYS = {"lora_rank": RANK, "lora_target": "all", "learning_rate": LEARNING_RATE}
