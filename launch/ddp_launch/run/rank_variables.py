"""Gives each rank torchrun's variables, through a shell that sets them and execs the program."""

import itertools
import os
import random
import shlex
import socket
from collections.abc import Mapping, Sequence

from ddp_watchdog.launch.launcher import LAUNCHERS

# dash would drop exported functions, such as `module`. With -p, bash reads no file of the user's.
_BASH = ["/bin/bash", "--norc", "-p"]
_PORTS = range(20000, 29000)  # below those that the kernel gives out, and torchrun's 29500


def free_port() -> int:
    """Pick a port that is free on this host, and so probably on the others."""
    for port in random.sample(_PORTS, 20):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            break
    return port


def with_rank_variables(
    program: Sequence[str],
    family: str,
    hosts: Mapping[str, int],
    port: int,
    given: Mapping[str, str],
    prelude: str = "",
) -> list[str]:
    """Wrap the program in a shell command that exports RANK, WORLD_SIZE and the rest.

    `hosts` has each host's number of ranks, in rank order. A MASTER_ADDR or MASTER_PORT in `given`
    is kept. The shell runs `prelude` last, with the program in "$@".
    """
    names = LAUNCHERS[family]
    counts = list(hosts.values())
    values = {
        "RANK": f"${names.rank}",
        "WORLD_SIZE": f"${names.size}",
        "LOCAL_RANK": f"${names.local_rank}",
    }
    if family == "srun":  # which has no variable for the count on one node
        values["GROUP_RANK"] = "$SLURM_NODEID"
        values["LOCAL_WORLD_SIZE"] = _count_of_node(counts) if counts else "$WORLD_SIZE"
    else:
        values["LOCAL_WORLD_SIZE"] = f"${names.local_size}"
        values["GROUP_RANK"] = _number_of_host(counts)
    values["MASTER_ADDR"] = shlex.quote(given.get("MASTER_ADDR") or _first_address(hosts))
    values["MASTER_PORT"] = shlex.quote(given.get("MASTER_PORT") or str(port))
    exports = "".join(f"export {name}={value}; " for name, value in values.items())
    shell = _BASH if os.path.exists(_BASH[0]) else ["/bin/sh"]
    return [*shell, "-c", f'{exports}{prelude}exec "$@"', "ddp-rank", *program]


def _number_of_host(counts: Sequence[int]) -> str:
    """Return a shell expression for the index of the rank's host."""
    if len(set(counts)) <= 1:
        return "$((RANK / LOCAL_WORLD_SIZE))"
    firsts = itertools.accumulate(counts[:-1])
    return f"$(({' + '.join(f'(RANK >= {first})' for first in firsts)}))"


def _count_of_node(counts: Sequence[int]) -> str:
    """Return a shell expression for the number of ranks on the rank's node."""
    if len(set(counts)) == 1:
        return str(counts[0])
    terms = (f"(GROUP_RANK == {node}) * {count}" for node, count in enumerate(counts))
    return f"$(({' + '.join(terms)}))"


def _first_address(hosts: Mapping[str, int]) -> str:
    if len(hosts) <= 1:
        return "127.0.0.1"
    name = next(iter(hosts)).rpartition("@")[2]
    return socket.gethostname() if name in ("localhost", "127.0.0.1") else name
