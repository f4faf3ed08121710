"""What the tests share."""

import os

import torch

if not torch.cuda.device_count():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported, which other libraries do
