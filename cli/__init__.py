"""The commands and the launcher."""
