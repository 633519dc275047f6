"""Waiting for an operation, in asyncio or in a blocking call."""

import asyncio
import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Generator
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from . import _native
from .errors import ForkedError

T = TypeVar("T")
Native: TypeAlias = Any

# A task whose requests keep ending at once lets other tasks run after this many.
_TURN = 32
_counter = itertools.count(1)


class Request(Generic[T]):
    """An operation that ends with a `T` or an error. `await` it, or `wait` for it, from any thread.

    A time-out, Ctrl-C and the cancelling of the waiting task all `cancel` it. If it is only
    dropped, a send, a write, a read, a reply or an offer goes on, and anything else is cancelled.
    """

    __slots__ = ("_convert", "_native", "_owner", "_result")

    def __init__(
        self, native: Native, owner: object, convert: Callable[[Any], T] | None = None
    ) -> None:
        self._native = native
        self._owner = owner
        self._convert = convert
        self._result: list[T] = []

    def done(self) -> bool:
        """Whether it has ended, so that `wait` returns at once."""
        return self._native.test()

    def wait(self, timeout: float | None = None) -> T:
        """Blocks without the GIL. It raises `TimedOutError` after `timeout` seconds."""
        try:
            if not self._native.wait(math.inf if timeout is None else timeout):
                self._native.cancel(True)
        except BaseException:
            self.cancel()
            raise
        return self._take()

    def cancel(self) -> None:
        """Ends it with `CancelledError`, unless it has ended. No message or call is lost.

        A transfer whose data has begun to move goes on, and holds its buffer until it is over.
        """
        with contextlib.suppress(ForkedError):
            self._native.cancel(False)

    def __await__(self) -> Generator[Any, None, T]:
        native = self._native
        try:
            if next(_counter) % _TURN == 0:
                yield
            while not (state := native.step()):
                if state is None:
                    yield
                else:
                    yield from _Mailbox.current().sleep(native)
        except (asyncio.CancelledError, KeyboardInterrupt):
            self.cancel()
            raise
        return self._take()

    def _take(self) -> T:
        result = self._native.result()
        if self._convert is None:
            return result
        if not self._result:
            self._result.append(self._convert(result))
        return self._result[0]


class _Mailbox:
    """Wakes the tasks of one event loop, which keeps this alive as a reader until it closes."""

    _all: ClassVar["weakref.WeakValueDictionary[int, _Mailbox]"] = weakref.WeakValueDictionary()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._native = _native.Mailbox()
        self._sleepers: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._native.fileno(), self._wake)

    @classmethod
    def current(cls) -> "_Mailbox":
        loop = asyncio.get_running_loop()
        return cls._all.get(id(loop)) or cls._all.setdefault(id(loop), cls(loop))

    def sleep(self, request: Native) -> Generator[Any, None, None]:
        token = next(_counter)
        if not request.watch(self._native, token):
            self._sleepers[token] = news = self._loop.create_future()
            try:
                yield from news
            finally:
                del self._sleepers[token]

    def _wake(self) -> None:
        for token in self._native.take():
            if (news := self._sleepers.get(token)) and not news.done():
                news.set_result(None)
