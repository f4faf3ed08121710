"""Shardline's own format, which does not know the layout."""
