"""Maps the checkout's root to the package `shardline`, so that no folder is installed under a bare name."""

from setuptools import find_packages, setup

setup(package_dir={"shardline": "."}, packages=["shardline", *(f"shardline.{name}" for name in find_packages())])
