"""Starts a node's ranks, or all nodes over SSH."""
