"""Listen on each of the driver's interfaces, so that a probe can tell which ones it reaches."""

import secrets
import selectors
import socket
import threading
from contextlib import suppress

import psutil


def interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }


class Listeners:
    """Each sends `token` to whoever connects, and reads nothing."""

    def __init__(self, addresses: dict[str, str], ports: tuple[int, int] | None) -> None:
        self.token = secrets.token_hex(8)
        self.addresses: dict[str, tuple[str, int]] = {}
        self._selector = selectors.DefaultSelector()
        for name, address in addresses.items():
            # From the top, as the scheduler takes its port from the bottom.
            for port in range(ports[1], ports[0] - 1, -1) if ports else [0]:
                with suppress(OSError):
                    server = socket.create_server((address, port))
                    server.setblocking(False)
                    self._selector.register(server, selectors.EVENT_READ, server)
                    self.addresses[name] = server.getsockname()
                    break
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._greet, name="daskrig-doctor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _greet(self) -> None:
        with self._selector:
            while not self._closed.is_set():
                for key, _ in self._selector.select(0.1):
                    with suppress(OSError), key.data.accept()[0] as connection:
                        connection.send(self.token.encode())
            for key in self._selector.get_map().values():
                key.data.close()
