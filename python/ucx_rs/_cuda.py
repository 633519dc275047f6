"""Waiting for the kernels that a CUDA stream has queued."""

import ctypes
import functools
from typing import Any, TypeAlias

from .errors import Error, InvalidArgumentError

Stream: TypeAlias = Any
"""A CUDA stream's handle, or a stream of PyTorch, CuPy or any type with `__cuda_stream__`."""

# The number that DLPack and the CUDA array interface give to the legacy default stream.
LEGACY_STREAM = 1


def handle_of(stream: Stream) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or handle < 0:
        raise InvalidArgumentError(f"{stream!r} is not a CUDA stream")
    return handle


def synchronize(device: int, stream: int) -> None:
    """Waits without the GIL. A default stream is that of the device's primary context."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            _call("cuStreamSynchronize", ctypes.c_void_p(0 if stream == LEGACY_STREAM else stream))
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise Error(f"cannot wait for the buffer's stream: {name} gave CUDA error {status}")
