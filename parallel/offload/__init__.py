"""Copies to and from host memory, beside the compute."""
