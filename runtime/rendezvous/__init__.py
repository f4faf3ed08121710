"""Brings a job's nodes, and then its ranks, together."""
