"""Gives a test's job a port that nothing else can take before the job listens on it."""

import atexit
import socket


def reserved_port():
    """The kernel gives no other socket a port that is bound, so ours stays bound until we exit.

    A server that sets SO_REUSEADDR, as torch's store does, can still listen there.
    """
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder.getsockname()[1]


def store_options():
    """torchrun's options for a store of the job's own, on loopback."""
    return ["--master-addr=127.0.0.1", f"--master-port={reserved_port()}"]


def store_variables():
    """The same for ranks that torchrun does not start."""
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved_port())}
