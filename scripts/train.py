"""The entry for torchrun, deepspeed, accelerate and srun: `torchrun ... scripts/train.py [the arguments of train]`.

It runs the checkout that it lies in, whether or not that is installed.
"""

import importlib.util
import sys
from pathlib import Path


def import_checkout() -> None:
    root = Path(__file__).resolve().parent.parent
    spec = importlib.util.spec_from_file_location("shardline", root / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["shardline"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["shardline"])


if __name__ == "__main__":
    import_checkout()
    from shardline.cli.main import main

    main(["train", *sys.argv[1:]], worker_command=[str(Path(__file__).absolute())])
