"""Shardline: tensor-, pipeline- and data-parallel training of Hugging Face Llama, Qwen and Baichuan models.

The commands, job keys and output files in docs/ are the public interface. Every Python name is internal.
"""

__version__ = "0.9.0"
