"""Connecting the ranks of one machine, without opening a port to the network.

torch's store, Gloo and NCCL have no authentication, and ranks unpickle what their peers send.
"""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from lit_rl.utils.errors import RunError

_ADDRESS = "127.0.0.1"
_INTERFACE = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")
_VARIABLES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


@contextmanager
def loopback_interface() -> Iterator[None]:
    """A process group that is started here listens on loopback only."""
    before = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(_VARIABLES, _INTERFACE))
    try:
        yield
    finally:
        for name in _VARIABLES:
            del os.environ[name]
        os.environ.update(before)


def loopback_store(port: int, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """The store by which ranks find each other. torch's own would listen on every interface."""
    try:
        listener = None if rank else socket.create_server((_ADDRESS, port)).detach()
    except OSError as error:
        raise RunError(f"Can't listen on port {port}: {error.strerror}. Set MASTER_PORT.") from None
    return dist.TCPStore(_ADDRESS, port, world_size, rank == 0, timeout, master_listen_fd=listener)
