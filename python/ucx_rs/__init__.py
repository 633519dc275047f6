"""Messages, calls, remote memory and tensors over shared memory, TCP and RDMA.

Each operation returns a `Request`, which you `await` or `wait()` for.
"""

from . import _native
from ._addresses import Address, Key
from ._call import Call, Client, Server
from ._command import library_path
from ._endpoint import Endpoint
from ._region import Blocks, Region, RemoteRegion
from ._request import Request
from ._tensor import Exchange, Peer, Tensor
from ._worker import Listener, Message, Notice, Received, Worker
from .errors import (
    AccessError,
    CancelledError,
    ClosedError,
    ConnectionLostError,
    Error,
    ForkedError,
    InvalidArgumentError,
    PeerError,
    RejectedError,
    RemoteError,
    TimedOutError,
    TruncatedError,
    UnreachableError,
)

__version__: str = _native.VERSION
__all__ = [
    "AccessError",
    "Address",
    "Blocks",
    "Call",
    "CancelledError",
    "Client",
    "ClosedError",
    "ConnectionLostError",
    "Endpoint",
    "Error",
    "Exchange",
    "ForkedError",
    "InvalidArgumentError",
    "Key",
    "Listener",
    "Message",
    "Notice",
    "Peer",
    "PeerError",
    "Received",
    "Region",
    "RejectedError",
    "RemoteError",
    "RemoteRegion",
    "Request",
    "Server",
    "Tensor",
    "TimedOutError",
    "TruncatedError",
    "UnreachableError",
    "Worker",
    "library_path",
]
