"""Converting, merging and exporting."""
