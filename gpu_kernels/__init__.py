"""Triton kernels. Each stands in for plain torch code elsewhere, which is its definition and what a CPU runs.

A model's widths are compiled in, and the number of tokens never is. Triton keeps what it builds on disk.
"""
