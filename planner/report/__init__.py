"""A plan, and advice about it, in words."""
