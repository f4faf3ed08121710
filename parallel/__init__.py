"""Ranks, shards, tensor-parallel layers, the pipeline and the sharded optimizer. Knows no model family."""
