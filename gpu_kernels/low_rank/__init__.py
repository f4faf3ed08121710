"""LoRA's thin matmuls for one linear layer in five launches, with its dropout.

Each direction narrows one side of the layer to the hidden values, and widens those to the other. Memory limits both.
So dropout's masks are never stored: each pass over the inputs hashes them again.
"""
