"""GPU memory that processes of one host share, straight from CUDA's driver.

torch's own sharing pickles, opens a context on the peer's GPU, and in many containers fails for expandable segments.
"""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import torch

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    """`CUipcMemHandle`. It is passed by value, which an array alone would not be."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


_ARGUMENTS: dict[str, list[type]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuIpcGetMemHandle": [POINTER(_Handle), c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _Handle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
}


class CudaMemory:
    """A `PeerMemory` in the context that torch uses."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        torch.cuda.init()
        self._driver = ctypes.CDLL("libcuda.so.1")
        for name, types in _ARGUMENTS.items():
            getattr(self._driver, name).argtypes = types
        card, self._context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(card), device.index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), card)

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._in_context("cuMemAlloc_v2", byref(address), size)
        return address.value

    def free(self, address: int) -> None:
        self._in_context("cuMemFree_v2", address)

    def export(self, address: int) -> bytes:
        handle = _Handle()
        self._in_context("cuIpcGetMemHandle", byref(handle), address)
        return bytes(handle)

    def open(self, handle: bytes) -> int:
        address, theirs = c_uint64(), _Handle.from_buffer_copy(handle)
        self._in_context("cuIpcOpenMemHandle_v2", byref(address), theirs, _LAZY_ENABLE_PEER_ACCESS)
        return address.value

    def close(self, address: int) -> None:
        self._in_context("cuIpcCloseMemHandle", address)

    def copy(self, target: int, source: int, size: int, stream: torch.cuda.Stream | None) -> None:
        assert stream is not None
        self._in_context("cuMemcpyAsync", target, source, size, stream.cuda_stream)

    def _in_context(self, name: str, *arguments: object) -> None:
        """Unlike CUDA's runtime, the driver gives a new thread no context."""
        self._call("cuCtxSetCurrent", self._context)
        self._call(name, *arguments)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            error = c_char_p()
            self._driver.cuGetErrorName(status, byref(error))
            raise RuntimeError(f"{name.removesuffix('_v2')} gave {error.value.decode() if error.value else status}")
