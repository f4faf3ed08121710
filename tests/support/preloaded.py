"""What the server of `ranks` imports once, so that no rank that forks from it has to."""

import contextlib
import importlib

import torch

from shardline.errors import UserError
from shardline.parallel.tensor.quantised import check_bitsandbytes

for name in (
    "pytest",  # for a rank whose function is in a test's file
    "shardline.cli.train",
    "torch._dynamo",
    "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto",
):
    importlib.import_module(name)

# bitsandbytes starts CUDA, which a fork could then not use. The schedules import PEFT, which may import it.
if not torch.cuda.device_count():
    with contextlib.suppress(UserError):
        check_bitsandbytes()
    importlib.import_module("transformers.optimization")
