"""Brings every rank's facts to rank 0: through the job's folder, or else through MPI."""

import time
from dataclasses import replace

from mpi4py import MPI

from ddp.doctor import links
from ddp.doctor.facts import RankFacts
from ddp_launch.transport.arrangement import Arrangement
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.system.records import decode, encode

_TOPIC = "doctor"
_FACTS_TAG = 2
_RELEASE_TAG = 3
_DEADLINE_S = 15.0
_LONGEST_S = links.MOST_ROUNDS * links.ROUND_S + 6 * _DEADLINE_S
_NAP_S = 0.02  # ranks that wait must not take a core from those that measure
_NAME_BYTES = 64


def gather(comm: MPI.Intracomm, facts: RankFacts, arrangement: Arrangement) -> list[RankFacts]:
    """Measure the links, and return all facts on rank 0 and its own on any other. Collective."""
    hosts = dict(arrangement.hosts) or _first_ranks(comm, facts.host)
    if len(hosts) > 1 and comm.rank in hosts:
        facts = replace(facts, links=links.measure_links(comm, list(hosts), list(hosts.values())))
    folder = JobFolder(arrangement.job_folder) if len(arrangement.hosts) > 1 else None
    measuring_s = len(list(links.rounds(len(hosts)))) * links.ROUND_S
    deadline = time.monotonic() + measuring_s + _DEADLINE_S + (folder.lag_s if folder else 0)
    if comm.rank != 0:
        if not (folder and folder.write(_TOPIC, str(comm.rank), facts)):
            text = encode(facts).encode()
            links.finish([comm.Isend(text, 0, _FACTS_TAG)], deadline, nap_s=_NAP_S)
        return [facts]
    found = {0: facts}
    while len(found) < comm.size and time.monotonic() < deadline:
        arrived = [_receive(comm, deadline)]
        if folder:
            unread = (name for name in folder.names(_TOPIC) if int(name) not in found)
            arrived += [folder.read(_TOPIC, name, RankFacts) for name in unread]
        found |= {theirs.rank: theirs for theirs in arrived if theirs}
        time.sleep(0 if any(arrived) else _NAP_S)
    return [found[rank] for rank in sorted(found)]


def _first_ranks(comm: MPI.Intracomm, host: str) -> dict[int, str]:
    """Return each host's name by its first rank, or nothing if the ranks cannot talk."""
    mine = host.encode().ljust(_NAME_BYTES)[:_NAME_BYTES]
    names = bytearray(_NAME_BYTES * comm.size)
    deadline = time.monotonic() + _DEADLINE_S
    if not links.finish([comm.Iallgather(mine, names)], deadline, nap_s=_NAP_S):
        links.abandoned.append((mine, names))
        return {}
    firsts: dict[str, int] = {}
    for rank in range(comm.size):
        name = names[rank * _NAME_BYTES :][:_NAME_BYTES].decode(errors="replace").strip()
        firsts.setdefault(name, rank)
    return {rank: name for name, rank in firsts.items()}


def _receive(comm: MPI.Intracomm, deadline: float) -> RankFacts | None:
    status = MPI.Status()
    if comm.Iprobe(tag=_FACTS_TAG, status=status):
        text = bytearray(status.Get_count())
        if links.finish([comm.Irecv(text, status.source, _FACTS_TAG)], deadline):
            return decode(text.decode(), RankFacts)
    return None


def agree_to_finalize(comm: MPI.Intracomm, troubled: bool) -> bool:
    """Return whether MPI can be finalised, which the others wait to hear from rank 0. Collective.

    If its links are `troubled`, rank 0 says nothing and must exit, and the launcher ends the rest.
    """
    if comm.rank != 0:
        requests = [comm.Irecv(bytearray(), 0, _RELEASE_TAG)]
    elif troubled:
        return False
    else:
        requests = [comm.Isend(b"", rank, _RELEASE_TAG) for rank in range(1, comm.size)]
    return links.finish(requests, time.monotonic() + _LONGEST_S, nap_s=_NAP_S)
