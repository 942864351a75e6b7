import socket

import pytest


@pytest.fixture
def closed_port():
    """A port that refuses connections. It is held, so that no other server can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
