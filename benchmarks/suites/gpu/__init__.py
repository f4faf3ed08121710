"""On one GPU."""
