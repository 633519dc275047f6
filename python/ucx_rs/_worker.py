"""The worker, which owns connections, receives messages and registers memory."""

from collections.abc import Mapping
from typing import NamedTuple

from . import _native
from ._addresses import Address, resolve
from ._closing import Closing, Scoped, close_once, flush_and_close
from ._cuda import Stream
from ._endpoint import Endpoint
from ._memory import Buffer, borrow
from ._region import Region
from ._request import Native, Request

_EXACT = (1 << 64) - 1


class Received(NamedTuple):
    """The tag and the number of bytes that a receive has got."""

    tag: int
    length: int


class Message(NamedTuple):
    """A message in a buffer of its own."""

    tag: int
    data: memoryview


class Notice(NamedTuple):
    """The number that a peer's access came with, and the `id` of the endpoints to that peer."""

    value: int
    endpoint_id: int


class Worker(Closing):
    """One end of any number of connections. Any thread and any event loop may use it.

    A thread of its own serves its peers while the program does something else. `settings`, such as
    `{"TLS": "tcp"}`, override the `UCX_*` variables.
    """

    def __init__(self, settings: Mapping[str, str] | None = None) -> None:
        super().__init__(_native.Worker(dict(settings or {})), flush_and_close)

    @property
    def address(self) -> Address:
        """What a peer passes to `connect`."""
        return Address(self._native.address())

    def connect(self, address: Address | tuple[str, int]) -> Endpoint:
        """Connects to a worker, or to a listener's host and port. Operations wait for that."""
        if isinstance(address, Address):
            return Endpoint(self._native.connect(address.packed), self)
        return Endpoint(self._native.dial(resolve(address)), self)

    def listen(self, host: str, port: int = 0) -> "Listener":
        """Listens for clients. Anyone who can reach the port may connect."""
        return Listener(self._native.listen(resolve((host, port))), self)

    def receive_into(
        self, buffer: Buffer, tag: int = 0, *, mask: int = _EXACT, stream: Stream = None
    ) -> Request[Received]:
        """Receives the first message, from any peer, whose tag equals `tag` in the bits of `mask`.

        If it is cancelled while a message is arriving, that goes on into `buffer`, and from there
        to the next receive. Until then, pass the buffer only to a receive of the same tag.
        """
        memory = borrow(buffer, writable=True, stream=stream)
        return Request(self._native.receive_into(memory, tag, mask), self, Received._make)

    def receive(self, tag: int = 0, *, mask: int = _EXACT) -> Request[Message]:
        """Receives a message of any size. It takes one only while it is waited for.

        If it is cancelled while a message is arriving, that goes to the next call of this method.
        """
        request = self._native.receive(tag, mask)
        return Request(request, self, lambda got: Message(got[0], memoryview(got[1])))

    def register(self, buffer: Buffer, *, writable: bool = False, stream: Stream = None) -> Region:
        """Lets peers read `buffer` and, if `writable`, write it. The region keeps it alive."""
        memory = borrow(buffer, writable=True, stream=stream)
        return Region(self._native.register(memory, writable), self, buffer)

    def allocate(self, length: int, *, writable: bool = False) -> Region:
        """Makes a region of zeroed memory. Peers on this host map it, which is the fastest way."""
        region, memory = self._native.allocate(length, writable)
        return Region(region, self, memoryview(memory))

    def notice(self) -> Request[Notice]:
        """Waits for a peer's access that came with a notice, once that access has taken effect."""
        return Request(self._native.notice(), self, Notice._make)


class Listener(Scoped):
    """A port that clients can connect to."""

    def __init__(self, native: Native, worker: Worker) -> None:
        self._native = native
        self._worker = worker
        self.port: int = native.port

    def accept(self) -> Request[Endpoint]:
        """Waits for the next client."""
        worker = self._worker
        return Request(worker._native.accept(self._native), self, lambda it: Endpoint(it, worker))

    def close(self) -> None:
        """Rejects the clients that wait. Accepted ones stay."""
        close_once(self._native.close)
