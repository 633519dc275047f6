"""Closing an object at the end of a `with`, when it is collected, or when the interpreter exits."""

import abc
import contextlib
import weakref
from collections.abc import Callable
from typing import Self

from ._request import Native, Request
from .errors import ClosedError, Error, ForkedError, TimedOutError

# The seconds for which a close that the program did not ask for waits for a stopped peer.
PATIENCE = 5.0


class Scoped(abc.ABC):
    """An object that is closed at the end of a `with`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Closing(Scoped):
    """An object that delivers what it has sent before it goes."""

    def __init__(self, native: Native, close: Callable[[Native, float | None], None]) -> None:
        self._native = native
        self._close = close
        self._finalizer = weakref.finalize(self, _close_quietly, close, native)

    def close(self, timeout: float | None = PATIENCE) -> None:
        """Waits until live peers hold what has been sent, and ends everything else.

        After `timeout` seconds it closes by force, and raises `TimedOutError`.
        """
        if self._finalizer.detach():
            close_once(lambda: self._close(self._native, timeout))


def flush_and_close(native: Native, timeout: float | None) -> None:
    """Ignores the failures of earlier operations, and of peers that have left."""
    try:
        Request(native.flush(), None).wait(timeout)
    except TimedOutError:
        raise
    except Error:
        pass
    finally:
        native.close()


def close_once(close: Callable[[], object]) -> None:
    """Does nothing to an object that is closed already, or that is the parent process's."""
    with contextlib.suppress(ClosedError, ForkedError):
        close()


def _close_quietly(close: Callable[[Native, float | None], None], native: Native) -> None:
    with contextlib.suppress(Error):
        close(native, PATIENCE)
