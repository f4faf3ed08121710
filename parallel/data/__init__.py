"""Data parallelism: gradients are reduced, and new weights gathered, in buckets."""
