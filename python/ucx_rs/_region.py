"""Memory that peers read and write, whole or as lists of blocks."""

from collections.abc import Iterable
from typing import SupportsIndex

from . import _native
from ._addresses import Key
from ._closing import Scoped, close_once
from ._cuda import Stream
from ._memory import Buffer, borrow
from ._request import Native, Request
from .errors import InvalidArgumentError


class Region(Scoped):
    """Memory that the peers who have its `key` can reach, until it is closed or collected."""

    def __init__(self, native: Native, worker: object, buffer: Buffer) -> None:
        self._native = native
        self._worker = worker
        self.key = Key(native.key)
        self.buffer: Buffer = buffer
        """The registered object, or a `memoryview` of the allocated memory."""

    def close(self) -> None:
        """Revokes the key. That of allocated memory works until its last view has gone too."""
        close_once(self._native.close)
        self.buffer = None


class Blocks:
    """Pairs block `local[i]` of a buffer with block `remote[i]` of a region, each of `size` bytes.

    The indices are arrays or sequences of integers. A list can be used any number of times.
    """

    def __init__(
        self, local: Iterable[SupportsIndex], remote: Iterable[SupportsIndex], size: int
    ) -> None:
        ours, theirs = _indices(local), _indices(remote)
        if len(ours) != len(theirs):
            raise InvalidArgumentError(f"{len(ours)} local blocks meet {len(theirs)} remote ones")
        if size <= 0:
            raise InvalidArgumentError(f"the size of a block must be positive, not {size}")
        self._native = _native.Blocks(ours, theirs, size)


def _indices(indices: Iterable[SupportsIndex]) -> list[SupportsIndex]:
    found = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    if found and isinstance(found[0], bool):
        raise InvalidArgumentError("blocks are chosen by their indices, not by a mask")
    return found


class RemoteRegion:
    """A peer's region. A `notice` of 32 bits reaches its worker after the access."""

    def __init__(self, key: Native, endpoint: Native, owner: object) -> None:
        self._key = key
        self._endpoint = endpoint
        self._owner = owner
        self.length: int = key.length

    def read(self, buffer: Buffer, offset: int = 0, *, stream: Stream = None) -> Request[None]:
        """Fills `buffer` with the bytes from `offset`."""
        memory = borrow(buffer, writable=True, stream=stream)
        return Request(self._endpoint.get(memory, self._key, offset), self)

    def write(
        self, buffer: Buffer, offset: int = 0, *, notice: int | None = None, stream: Stream = None
    ) -> Request[None]:
        """Ends when `buffer` is free. The endpoint's `flush` tells that the bytes have landed."""
        memory = borrow(buffer, stream=stream)
        return Request(self._endpoint.put(memory, self._key, offset, notice), self)

    def read_blocks(
        self, buffer: Buffer, blocks: Blocks, *, notice: int | None = None, stream: Stream = None
    ) -> Request[None]:
        """Fills the blocks of `buffer`, in one operation."""
        return self._list(borrow(buffer, writable=True, stream=stream), blocks, notice, False)

    def write_blocks(
        self, buffer: Buffer, blocks: Blocks, *, notice: int | None = None, stream: Stream = None
    ) -> Request[None]:
        """Writes the blocks of `buffer` in one operation, which ends as `write` does."""
        return self._list(borrow(buffer, stream=stream), blocks, notice, True)

    def _list(self, memory: Native, blocks: Blocks, notice: int | None, put: bool) -> Request[None]:
        request = self._endpoint.transfer_list(memory, self._key, blocks._native, notice, put)
        return Request(request, self)
