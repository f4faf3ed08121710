"""From cached tokens to examples, steps and micro-batches."""
