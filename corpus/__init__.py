"""From data files to tokens, and from tokens to the micro-batches of each step."""
