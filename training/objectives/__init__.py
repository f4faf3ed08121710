"""What a stage trains for: one module an objective."""
