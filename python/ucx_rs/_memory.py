"""Borrowing an object's bytes, through the buffer protocol, DLPack or the CUDA array interface."""

import math
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from . import _cuda, _native
from ._cuda import Stream
from ._request import Native
from .errors import InvalidArgumentError

Buffer: TypeAlias = Any
"""An object with the buffer protocol, `__dlpack__` or `__cuda_array_interface__`."""

# DLPack's kinds of device, and its codes of types.
CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

_ARRAY_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex", "b": "bool"}
_FORMAT_KINDS = {"bhilqn": "int", "BHILQNc": "uint", "efd": "float", "ZFD": "complex", "?": "bool"}
NATIVE_ORDER, _FOREIGN_ORDER = ("<", ">!") if sys.byteorder == "little" else (">", "<")


class Array(NamedTuple):
    memory: Native
    dtype: str
    shape: Sequence[int]


def borrow(buffer: Buffer, *, writable: bool = False, stream: Stream = None) -> Native:
    """The object's bytes, once its producer has written them. They keep the object alive."""
    view = _view(buffer, writable)
    if view is None:
        return _borrow_foreign(buffer, writable, stream).memory
    return _native.Memory.of_view(view)


def borrow_array(buffer: Buffer, stream: Stream) -> Array:
    """Does what `borrow` does, and also finds the type and the shape."""
    view = _view(buffer, False)
    if view is None:
        return _borrow_foreign(buffer, False, stream)
    code = view.format.lstrip("@=" + NATIVE_ORDER)[0]
    kind = next((kind for codes, kind in _FORMAT_KINDS.items() if code in codes), None)
    dtype = _type_name(kind, 8 * view.itemsize) if kind else f"the format {view.format!r}"
    return Array(_native.Memory.of_view(view), dtype, view.shape or ())


def row_major_strides(shape: Sequence[int], item: int = 1) -> list[int]:
    return [item * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _view(buffer: Buffer, writable: bool) -> memoryview | None:
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError, BufferError) as error:
        if hasattr(buffer, "__dlpack__") or hasattr(buffer, "__cuda_array_interface__"):
            return None
        if isinstance(error, TypeError):
            raise TypeError(
                f"{type(buffer).__name__} has none of the buffer protocol, __dlpack__ and "
                "__cuda_array_interface__"
            ) from None
        raise
    _check(view.c_contiguous, writable and view.readonly)
    # The names of a structure's fields stand between colons.
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise InvalidArgumentError("the buffer holds Python objects; serialize them first")
    return view


def _borrow_foreign(buffer: Buffer, writable: bool, stream: Stream) -> Array:
    streams = set() if stream is None else {_cuda.handle_of(stream)}
    if hasattr(buffer, "__dlpack__"):
        array, producer = _from_dlpack(buffer, writable), _cuda.LEGACY_STREAM
    else:
        interface = buffer.__cuda_array_interface__
        array = _from_interface(interface, buffer, writable)
        # A producer before version 3 names no stream, and may have work on the default one.
        producer = interface.get("stream", _cuda.LEGACY_STREAM)
    if array.memory.device is not None:
        for handle in (streams | {producer}) - {None}:
            _cuda.synchronize(array.memory.device, handle)
    return array


def _from_dlpack(buffer: Buffer, writable: bool) -> Array:
    device = int(buffer.__dlpack_device__()[0])
    if device not in (CPU, CUDA, PINNED, MANAGED):
        raise InvalidArgumentError(f"DLPack's device type {device} is neither the host nor CUDA")
    is_on_gpu = device in (CUDA, MANAGED)
    # The producer makes this stream wait for its own.
    stream = _cuda.LEGACY_STREAM if is_on_gpu else None
    try:
        capsule = buffer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = buffer.__dlpack__(stream=stream)
    address, (code, bits, lanes), shape, strides, is_writable = _native.import_dlpack(capsule)
    _check(_is_row_major(shape, strides, 1), writable and not is_writable)
    if bits * lanes % 8:
        raise InvalidArgumentError(f"elements of {bits * lanes} bits are not supported")
    length = math.prod(shape) * bits * lanes // 8
    kind = KINDS.get(code) if lanes == 1 else None
    dtype = _type_name(kind, bits) if kind else f"DLPack's type {code} with {lanes} lanes"
    return Array(_native.Memory.at(address, length, is_on_gpu, capsule), dtype, shape)


def _from_interface(interface: dict[str, Any], owner: object, writable: bool) -> Array:
    (address, is_read_only), shape = interface["data"], interface["shape"]
    typestr = interface["typestr"]
    if interface.get("mask") is not None or not re.fullmatch(r"[<>|=][biufcVS]\d+", typestr):
        raise InvalidArgumentError(f"a masked array, or one of {typestr!r}, is not supported")
    size = int(typestr[2:])
    _check(_is_row_major(shape, interface.get("strides"), size), writable and is_read_only)
    kind = None if typestr[0] in _FOREIGN_ORDER else _ARRAY_KINDS.get(typestr[1])
    dtype = _type_name(kind, 8 * size) if kind else repr(typestr)
    return Array(_native.Memory.at(address, math.prod(shape) * size, True, owner), dtype, shape)


def _type_name(kind: str, bits: int) -> str:
    return kind if kind == "bool" else f"{kind}{bits}"


def _is_row_major(shape: Sequence[int], strides: Sequence[int] | None, item: int) -> bool:
    if strides is None or 0 in shape:
        return True
    axes = zip(shape, strides, row_major_strides(shape, item), strict=True)
    return all(extent == 1 or stride == expected for extent, stride, expected in axes)


def _check(is_contiguous: bool, is_refused_target: bool) -> None:
    if not is_contiguous:
        raise InvalidArgumentError("the buffer is strided; pass one that is C-contiguous")
    if is_refused_target:
        raise InvalidArgumentError("the buffer is read-only, and this operation needs to write it")
