"""Shardline: tensor-, pipeline- and data-parallel training of Hugging Face Llama and Qwen models.

The commands, job keys and output files in docs/ are the public interface. Every Python name is internal.
"""

__version__ = "0.1.0"
