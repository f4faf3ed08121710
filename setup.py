"""Maps the checkout's root to the package `shardline`, so that no folder is installed under a bare name."""

from setuptools import setup

FOLDERS = ["gpu_kernels", "parallel", "models", "checkpoints_tools", "corpus", "planner", "training", "cli", "watch"]

setup(package_dir={"shardline": "."}, packages=["shardline", *(f"shardline.{folder}" for folder in FOLDERS)])
