"""The FLOP/s that a device could reach, against which MFU is stated."""

import time

import torch

from ..parallel.kernels import product

# Dense bf16 and fp16 TFLOP/s with fp32 accumulation, from NVIDIA's data sheets. The first name that matches counts.
_DATA_SHEET = {
    "H100 PCIe": 756,
    "H800 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H800": 989,
    "H200": 989,
    "A100": 312,
    "A800": 312,
    "A10": 125,
    "RTX 3090": 71,
    "RTX 4090": 165,
}


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """From the data sheet where it is known. Otherwise it is the best of a few timed matrix products."""
    if device.type == "cuda" and dtype != torch.float32:
        words = f" {torch.cuda.get_device_name(device).replace('-', ' ')} "
        for name, teraflops in _DATA_SHEET.items():
            if f" {name} " in words:
                return teraflops * 1e12
    side = 4096 if device.type == "cuda" else 512
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)
