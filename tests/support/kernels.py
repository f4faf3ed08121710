"""What the tests of Triton's kernels share. Without a GPU those run in its interpreter, which has no bf16."""

import pytest
import torch

ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"
HALF_DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.float16]
every_dtype = pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32], ids=str)


def random(dtype, *shape):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def exact(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def assert_rounded_once(ours, expected):
    """To its own dtype, after arithmetic in fp32."""
    limits = {"rtol": torch.finfo(ours.dtype).eps, "atol": 3e-6 * float(expected.detach().abs().max())}
    torch.testing.assert_close(ours.double(), expected.detach(), **limits)
