"""Work that only a kill can stop. It is both a process tool and a script for the baselines."""

import socket
import sys
from time import perf_counter

# So that a benchmark which is itself killed leaves nothing spinning for good.
_GIVE_UP_SECONDS = 60


def spin(port: int, token: str) -> None:
    """Hold a connection to the witness, and use the processor."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f"GET /{token} HTTP/1.1\r\n\r\n".encode())
        give_up_at = perf_counter() + _GIVE_UP_SECONDS
        while perf_counter() < give_up_at:
            pass


if __name__ == "__main__":
    spin(int(sys.argv[1]), sys.argv[2])
