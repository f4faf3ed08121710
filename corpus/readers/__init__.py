"""From a file of any type to its records."""
