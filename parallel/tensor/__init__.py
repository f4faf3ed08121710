"""Tensor and sequence parallelism: the linear layers, LoRA, the embedding and the head."""
