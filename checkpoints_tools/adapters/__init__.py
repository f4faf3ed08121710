"""PEFT's adapters: their files, their provenance, and merging them."""
