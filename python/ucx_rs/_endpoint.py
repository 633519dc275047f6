"""A connection from a worker to one peer."""

from ._addresses import Key
from ._closing import close_once
from ._cuda import Stream
from ._memory import Buffer, borrow
from ._region import RemoteRegion
from ._request import Native, Request


class Endpoint:
    """A connection. If its peer dies, each pending and later operation raises a `PeerError`."""

    def __init__(self, native: Native, worker: object) -> None:
        self._native = native
        self._worker = worker
        self.id: int = native.id

    def send(self, buffer: Buffer, tag: int = 0, *, stream: Stream = None) -> Request[None]:
        """Sends `buffer`, which must not change meanwhile. A large one awaits its match."""
        return Request(self._native.send(borrow(buffer, stream=stream), tag), self)

    def open(self, key: Key) -> RemoteRegion:
        """Gives access to one of the peer's regions."""
        if not isinstance(key, Key):
            raise TypeError(f"expected a region's Key, not {type(key).__name__}")
        return RemoteRegion(self._native.unpack_key(key.packed), self._native, self)

    def connected(self) -> Request[None]:
        """Ends once the connection is up."""
        return Request(self._native.connected(), self)

    def peer_closed(self) -> Request[None]:
        """Ends when the peer closes its endpoint, and fails if the peer dies."""
        return Request(self._native.peer_closed(), self)

    def flush(self) -> Request[None]:
        """Ends when earlier writes have landed. It reports any failure since the last flush."""
        return Request(self._native.flush(), self)

    def report(self) -> str:
        """The transports in use, and why others are not. The connection must be up."""
        return self._native.report()

    def close(self) -> Request[None]:
        """Ends when the pending operations have, and the peer holds all that was sent."""
        return Request(self._native.close(), self)

    def abort(self) -> None:
        """Closes by force, which cancels the pending operations."""
        close_once(self._native.abort)
