"""Predicts a plan's time, memory and bytes between nodes."""
