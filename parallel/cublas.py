"""An FP8 matmul that adds to its fp32 output. torch's cannot, so each micro-batch would cost two more passes over it.

This calls the cuBLASLt that torch has loaded. The numbers are those of `cublasLt.h`.
"""

import ctypes
import functools
from contextlib import ExitStack
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p

import torch
from torch import Tensor

FP32, E4M3, COMPUTE_FP32 = 0, 28, 68
TRANSPOSE_A, SCALE_OF_A = 3, 17  # attributes of a matmul
WORKSPACE_BYTES = 2**25


def add_fp8_matmul(total: Tensor, left: Tensor, right: Tensor, scale: Tensor, keep: bool) -> None:
    """`total += scale * left @ right.T`, of contiguous matrices. Without `keep`, `total` is not read."""
    (height, width), depth = total.shape, left.shape[1]
    workspace = total.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)
    with ExitStack() as made:

        def create(kind: str, *arguments: object) -> c_void_p:
            _call(f"{kind}Create", byref(handle := c_void_p()), *arguments)
            made.callback(_call, f"{kind}Destroy", handle)
            return handle

        def matrix(tensor: Tensor, kind: int, rows: int, columns: int) -> tuple[c_void_p, c_void_p]:
            """cuBLAS goes by columns, so it sees each one transposed, and takes `right` first."""
            return _address(tensor), create("MatrixLayout", kind, c_int64(columns), c_int64(rows), c_int64(columns))

        matmul = create("MatmulDesc", COMPUTE_FP32, FP32)
        for name, value in ((TRANSPOSE_A, c_int32(1)), (SCALE_OF_A, _address(scale))):
            _call("MatmulDescSetAttribute", matmul, name, byref(value), c_size_t(ctypes.sizeof(value)))
        factors = (*matrix(right, E4M3, width, depth), *matrix(left, E4M3, height, depth))
        output, weights = matrix(total, FP32, height, width), (byref(c_float(1)), byref(c_float(keep)))
        handle = c_void_p(torch.cuda.current_blas_handle())
        means = None, _address(workspace), c_size_t(WORKSPACE_BYTES), c_void_p(torch.cuda.current_stream().cuda_stream)
        _call("Matmul", handle, matmul, weights[0], *factors, weights[1], *output, *output, *means)


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with status {status}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
