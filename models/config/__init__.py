"""What config.json says, and each family as data."""
