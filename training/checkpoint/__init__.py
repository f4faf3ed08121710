"""Saving and resuming, and what may be replaced in output_dir."""
