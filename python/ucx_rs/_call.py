"""Calls and their replies, with cancellation and back-pressure. The protocol is `ucp::call`."""

from collections.abc import Mapping
from typing import Self

from . import _native
from ._addresses import resolve
from ._closing import Closing, Scoped, close_once, flush_and_close
from ._memory import Buffer, borrow
from ._request import Native, Request
from .errors import ClosedError


class Call:
    """A call that waits for its answer. If it is collected first, it fails."""

    def __init__(
        self, arrived: tuple[int, Native, tuple[str, int], Native], server: object
    ) -> None:
        self.method, body, self.client, self._native = arrived
        self.body = memoryview(body)
        self._server = server

    def reply(self, body: Buffer = b"") -> Request[None]:
        """Answers with `body`, which must not change until the request ends."""
        return Request(self._native.reply(borrow(body)), self)

    def fail(self, reason: str) -> None:
        """Answers with a `RemoteError`."""
        self._native.fail(reason)

    def cancelled(self) -> bool:
        """Whether the client has given up, or has gone."""
        return self._native.is_cancelled()


class Server(Closing):
    """Serves any client that can reach its port. `async for` gives each call."""

    def __init__(self, host: str, port: int = 0, settings: Mapping[str, str] | None = None) -> None:
        native = _native.Server(resolve((host, port)), dict(settings or {}))
        super().__init__(native, flush_and_close)
        self.port: int = native.port

    def next(self) -> Request[Call]:
        """Waits for the next call."""
        return Request(self._native.next(), self, lambda arrived: Call(arrived, self))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Call:
        try:
            return await self.next()
        except ClosedError:
            raise StopAsyncIteration from None


class Client(Scoped):
    """A connection to a `Server`. With 256 calls unanswered, further ones wait."""

    def __init__(self, native: Native) -> None:
        self._native = native

    @classmethod
    def connect(
        cls, host: str, port: int, settings: Mapping[str, str] | None = None
    ) -> Request[Self]:
        """Connects to the server at `host` and `port`."""
        request = _native.connect_client(resolve((host, port)), dict(settings or {}))
        return Request(request, None, cls)

    def call(self, method: int, body: Buffer = b"") -> Request[memoryview]:
        """Gives the reply to a body of up to 1 GiB. The server hears of a cancel."""
        return Request(self._native.call(method, borrow(body)), self, memoryview)

    def close(self) -> None:
        """Ends the connection, and the calls that are open."""
        close_once(self._native.close)
