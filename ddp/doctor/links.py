"""Latency and bandwidth between hosts. Every wait has a deadline, since a link may be dead."""

import os
import time
from collections.abc import Iterator, Sequence

from mpi4py import MPI

from ddp.doctor import link_speed
from ddp.doctor.facts import Link

ROUND_S = 5.0
MOST_ROUNDS = 7  # every pair of up to 8 hosts; beyond that, 7 partners for each host
_TAG = 1

# MPI may yet write to the buffer of a message that we gave up on.
abandoned: list[object] = []


def rounds(count: int) -> Iterator[list[tuple[int, int]]]:
    """Yield the pairs of hosts in each round of a round robin. No host has two partners at once."""
    seats = list(range(count + count % 2))
    for _ in range(min(len(seats) - 1, MOST_ROUNDS)):
        pairs = (sorted((seats[i], seats[-1 - i])) for i in range(len(seats) // 2))
        yield [(low, high) for low, high in pairs if high < count]
        seats.insert(1, seats.pop())


def measure_links(comm: MPI.Intracomm, leaders: Sequence[int], names: Sequence[str]) -> list[Link]:
    """Take part in each round, and return the links that this rank measured.

    The `leaders`, who are the first rank of each host, all call it.
    """
    me = leaders.index(comm.rank)
    started = time.monotonic()
    links = []
    for number, pairs in enumerate(rounds(len(leaders)), start=1):
        # A partner may have spent the whole of each earlier round waiting on a dead link.
        deadline = started + number * ROUND_S
        for low, high in pairs:
            if me == low:
                links.append(_probe(comm, leaders[high], (names[low], names[high]), deadline))
            elif me == high:
                _echo(comm, leaders[low], deadline)
    return links


def _probe(comm: MPI.Intracomm, peer: int, hosts: tuple[str, str], deadline: float) -> Link:
    """Time echoes from `peer`. An empty message then tells it that we are done."""
    out, back = (memoryview(bytearray(link_speed.SIZES[-1])) for _ in range(2))

    def time_echo(size: int) -> float | None:
        started = time.perf_counter()
        requests = [comm.Irecv(back[:size], peer, _TAG), comm.Isend(out[:size], peer, _TAG)]
        return time.perf_counter() - started if finish(requests, deadline) else None

    link = link_speed.measure(hosts, time_echo)
    if link.lost_bytes:
        abandoned.append((out, back))
    else:
        finish([comm.Isend(b"", peer, _TAG)], deadline)
    return link


def _echo(comm: MPI.Intracomm, peer: int, deadline: float) -> None:
    """Send back whatever `peer` sends, until an empty message comes."""
    buffer = bytearray(link_speed.SIZES[-1])
    status = MPI.Status()
    while finish([comm.Irecv(buffer, peer, _TAG)], deadline, status):
        if not (size := status.Get_count()):
            return
        if not finish([comm.Isend(memoryview(buffer)[:size], peer, _TAG)], deadline):
            break
    abandoned.append(buffer)


def finish(
    requests: list[MPI.Request], deadline: float, status: MPI.Status | None = None, nap_s: float = 0
) -> bool:
    """Wait for the requests until the deadline, and return whether they completed."""
    while not MPI.Request.Testall(requests, [status] if status else None):
        if time.monotonic() > deadline:
            abandoned.append(requests)
            return False
        if nap_s:
            time.sleep(nap_s)
        else:
            os.sched_yield()
    return True
