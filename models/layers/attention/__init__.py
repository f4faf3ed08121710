"""Softmax attention: the block, and the kernels that it chooses from."""
