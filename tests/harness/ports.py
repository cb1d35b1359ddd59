"""Ports for a job's rendezvous."""

import socket
from collections import deque

# Far more than one test asks for.
MOST_HELD = 32

_held: deque[socket.socket] = deque()


def free_port() -> int:
    """A loopback port that stays this test's while its launcher takes seconds to start.

    The kernel gives a bound port to no other socket that asks for any. As this one does not
    listen, a server that names the port and sets SO_REUSEADDR, as PyTorch's does, can have it.
    """
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _held.append(holder)
    if len(_held) > MOST_HELD:
        _held.popleft().close()
    return int(holder.getsockname()[1])
