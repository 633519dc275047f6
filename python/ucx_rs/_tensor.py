"""Tensors that are offered and requested by step and name. They speak to Rust's `ucp-tensor`."""

from collections.abc import Mapping
from typing import Any

from . import _native
from ._addresses import Address, resolve
from ._closing import Closing
from ._cuda import Stream
from ._memory import CPU, CUDA, KINDS, NATIVE_ORDER, Buffer, borrow_array, row_major_strides
from ._request import Native, Request

_CODES = {kind: code for code, kind in KINDS.items()}


class Tensor:
    """A received tensor. `numpy.asarray` and any framework's `from_dlpack` share its memory."""

    def __init__(self, received: tuple[Native, str, list[int]]) -> None:
        self._memory, self.dtype, shape = received
        self.shape = tuple(shape)
        self.device: int | None = self._memory.device
        """The ordinal of the GPU that holds the data, if one does."""
        self._kind = self.dtype.rstrip("0123456789")
        self._bits = int(self.dtype.removeprefix(self._kind) or 8)

    @property
    def data(self) -> memoryview:
        """The bytes of a tensor on the host."""
        return memoryview(self._memory)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CPU, 0) if self.device is None else (CUDA, self.device)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Native:
        # The data is complete, so the consumer's stream has nothing to wait for.
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("a tensor is exported only in place; copy it afterwards")
        layout = (_CODES[self._kind], self._bits, self.shape, row_major_strides(self.shape))
        return _native.export_dlpack(self._memory, layout, device, (max_version or (0, 0))[0] >= 1)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self.device is not None:
            raise TypeError("the tensor is on a GPU; use DLPack")
        return self._interface()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device is None or self._kind == "bfloat":
            raise AttributeError("the CUDA array interface cannot describe this tensor; use DLPack")
        return self._interface() | {"stream": None}

    def _interface(self) -> dict[str, Any]:
        if self._kind == "bfloat":
            raise TypeError("the array interface has no bfloat16; use DLPack")
        typestr = f"{NATIVE_ORDER}{self._kind[0]}{self._bits // 8}"
        data = (self._memory.address, False)
        return {"version": 3, "shape": self.shape, "typestr": typestr, "data": data}

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape}, device={self.device})"


class Peer:
    """An exchange that tensors can be requested from."""

    def __init__(self, peer: int, exchange: "Exchange") -> None:
        self._id = peer
        self._exchange = exchange

    def request(self, step: int, name: str, *, device: int | None = None) -> Request[Tensor]:
        """Asks for what the peer offers, or will offer. It comes to the GPU `device`, if given."""
        return Request(self._exchange._native.request(self._id, step, name, device), self, Tensor)

    def disconnect(self) -> None:
        """Ends the connection by force, which fails its transfers on both sides."""
        self._exchange._native.disconnect(self._id)


class Exchange(Closing):
    """Offers tensors to whoever connects, and requests them. A thread of its own serves its peers.

    Peers connect to its `address` or, if it was given a host and a port to `listen` at, to that.
    """

    def __init__(
        self,
        listen: tuple[str, int] | None = None,
        settings: Mapping[str, str] | None = None,
        *,
        max_tensor_bytes: int = 1 << 30,
        max_pool_bytes: int = 8 << 30,
    ) -> None:
        place = None if listen is None else resolve(listen)
        native = _native.Exchange(place, (max_tensor_bytes, max_pool_bytes), dict(settings or {}))
        super().__init__(native, _close)
        self.port: int | None = native.port

    @property
    def address(self) -> Address:
        """What a peer passes to `connect`."""
        return Address(self._native.address())

    def connect(self, address: Address | tuple[str, int]) -> Peer:
        """Connects to another exchange."""
        if isinstance(address, Address):
            return Peer(self._native.connect(address.packed), self)
        return Peer(self._native.dial(resolve(address)), self)

    def offer(
        self, step: int, name: str, tensor: Buffer, *, stream: Stream = None
    ) -> Request[None]:
        """Offers `tensor` to one request, and ends when it has been sent.

        A tensor on the host is copied now. One on a GPU must not change until the offer ends.
        """
        return Request(self._native.offer(step, name, *borrow_array(tensor, stream)), self)

    def abort_step(self, step: int) -> Request[None]:
        """Ends this side's offers and requests of `step`, and the peers' requests for it."""
        return Request(self._native.abort_step(step), self)


def _close(native: Native, timeout: float | None) -> None:
    Request(native.close(), None).wait(timeout)
