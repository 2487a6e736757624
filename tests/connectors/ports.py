"""Loopback ports that the test holds, at which no HTTP server answers."""

import socket
from contextlib import contextmanager


@contextmanager
def refusing_url():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def silent_tls_url():
    """The kernel accepts the connection, and the TLS handshake then never ends."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as held:
        yield f"https://127.0.0.1:{held.getsockname()[1]}"
