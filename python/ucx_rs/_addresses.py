"""What processes pass to each other in order to connect, and to reach memory."""

import socket
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address

from .errors import InvalidArgumentError, UnreachableError


@dataclass(frozen=True)
class Address:
    """The address of a worker or an exchange. It pickles, and whoever has it can connect."""

    packed: bytes = field(repr=False)


@dataclass(frozen=True)
class Key:
    """The key of a region. It pickles, and gives a connected peer the region's access."""

    packed: bytes = field(repr=False)


def resolve(address: tuple[str, int]) -> tuple[IPv4Address | IPv6Address, int]:
    """Looks a host up. IPv4 is preferred, so that a listener and its clients choose alike."""
    match address:
        case (str(host), int(port)) if 0 <= port < 1 << 16:
            try:
                found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            except (socket.gaierror, UnicodeError) as error:
                raise UnreachableError(f"cannot look up {host!r}: {error}") from None
            best = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            return ip_address(best[4][0]), port
    raise InvalidArgumentError(f"{address!r:.80} is not a host and a port, such as ('node7', 4000)")
