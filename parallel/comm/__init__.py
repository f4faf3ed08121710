"""Collectives, point-to-point channels and control messages."""
