"""The kinds of layer, and what they are built from."""
