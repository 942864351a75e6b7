"""This machine's own addresses."""

import socket
from contextlib import suppress


def is_routable(address: str) -> bool:
    """A link-local IPv6 address needs the name of an interface, which differs between machines."""
    return not address.startswith("fe80:")


def address_towards(host: str) -> str | None:
    """This machine's address on the route to another. Connecting a UDP socket sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError, ValueError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 22))
            if is_routable(address := probe.getsockname()[0]):
                return "127.0.0.1" if address == "::1" else str(address)
    return None
