"""What can go wrong. The native module raises these by name."""


class Error(Exception):
    """The base of this package's errors."""


class InvalidArgumentError(Error, ValueError):
    """A buffer, an address, a key or a setting cannot be used."""


class TimedOutError(Error, TimeoutError):
    """A wait reached its time-out, and its request was cancelled."""


class CancelledError(Error):
    """The request was cancelled, its endpoint aborted, or its step aborted."""


class ClosedError(Error):
    """The object, or its worker, has been closed."""


class ForkedError(Error):
    """The object belongs to the parent process. A child makes objects of its own."""


class TruncatedError(Error):
    """A message was longer than the buffer, which holds its start."""


class AccessError(Error):
    """An access leaves its region, is not permitted, or came after the region was closed."""


class RemoteError(Error):
    """The peer's program has failed a call, or a request for a tensor."""


class PeerError(Error, ConnectionError):
    """The connection has ended, or never began."""


class UnreachableError(PeerError):
    """No connection could be made."""


class RejectedError(PeerError):
    """The server did not accept the connection."""


class ConnectionLostError(PeerError):
    """The peer has died, closed by force or broken the protocol."""
