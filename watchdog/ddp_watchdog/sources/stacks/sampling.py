"""Samples ranks that keep no journal, and tells from their stacks alone where their time goes."""

import itertools
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from ddp_watchdog.diagnosis.running.history import PARTS
from ddp_watchdog.diagnosis.running.reasons import lines_of
from ddp_watchdog.model.frames import telling_frame
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.model.trends import (
    WAITS,
    Doing,
    Pace,
    Part,
    Profile,
    SampledHost,
    Samples,
    Window,
)
from ddp_watchdog.sources.stacks.calls import call_in_symbols
from ddp_watchdog.sources.stacks.profiles import Doings, profile_rank
from ddp_watchdog.sources.stacks.ranks import FoundJob, uses_mpi
from ddp_watchdog.sources.stacks.traffic import SharedMemory
from ddp_watchdog.sources.stacks.watching import apart_from_the_store
from ddp_watchdog.system import cores
from ddp_watchdog.system.connections import KeepAlives, connections_of
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.stacks import is_python
from ddp_watchdog.system.unwinder import NoStack, program_stack, unwind

_SAMPLES = 1000
_FEWEST_IN_A_PART = 8
_BETWEEN_PAUSES_S = 0.05


def sample_job(job: FoundJob, seconds: float) -> SampledHost:
    """Sample all the job's ranks on this host at once. Only a compiled rank is ever paused."""
    host = socket.gethostname()
    with ThreadPoolExecutor(len(job.ranks)) as pool:
        futures = {n: pool.submit(_sample, n, rank, host, seconds) for n, rank in job.ranks.items()}
        with_messages = probe(lambda: _parts_with_messages(job, seconds / PARTS), set[int]())
    sampled = {number: future.result() for number, future in futures.items()}
    return SampledHost(
        size=job.size,
        paces=tuple(pace for pace, _, _ in sampled.values()),
        samples=Samples(0, host, {number: profile for number, (_, profile, _) in sampled.items()}),
        moving_parts=tuple(with_messages.union(*(moving for _, _, moving in sampled.values()))),
    )


def _parts_with_messages(job: FoundJob, part_s: float) -> set[int]:
    """Where one rank has nearly all the work, no stack ever changes, but messages still pass."""
    memories = [SharedMemory(rank) for rank in job.ranks.values() if uses_mpi(rank)]
    digests = [memory.digest() for memory in memories]
    pids = [rank.pid for rank in job.ranks.values()]
    keep_alives = KeepAlives(pids)
    parts = set()
    for part in range(PARTS):
        time.sleep(part_s)
        before, digests = digests, [memory.digest() for memory in memories]
        connections = connections_of(pids, keep_alives.ends()) or ()
        if digests != before or any(
            c.idle_s < part_s for c in apart_from_the_store(connections, job)
        ):
            parts.add(part)
    return parts


def _sample(
    rank: int, process: Process, host: str, seconds: float
) -> tuple[Pace, Profile, list[int]]:
    """Also return the parts in which the rank went from one line to another."""
    queued_s = cores.queued_s(process)
    if is_python(process) or "/libpython" in process.read("maps"):
        profile, doings = profile_rank(process, seconds, _SAMPLES)
    else:
        doings = _unwind_for(process, seconds)
        profile = Profile(lines=lines_of(doings), cores=cores.allowed_cores(process))
    queued = (cores.queued_s(process) - queued_s) / seconds
    each = len(doings) // PARTS
    if each < _FEWEST_IN_A_PART:
        return Pace(rank, host, {}), profile, []
    pieces = [doings[place * each : (place + 1) * each] for place in range(PARTS)]
    changes = sum(a != b for a, b in itertools.pairwise(doing in WAITS for _, doing in doings))
    window = Window(
        parts=tuple(_part(piece, seconds / PARTS, queued) for piece in pieces),
        rounds_per_part=changes / 2 / PARTS,  # from work to waiting, and back
    )
    pace = Pace(rank, host, {0: window}, is_bound=cores.is_bound(process))
    return pace, profile, [place for place, piece in enumerate(pieces) if len(set(piece)) > 1]


def _part(doings: Doings, seconds: float, queued: float) -> Part:
    """Work in backward counts as waiting. That is the same on all ranks, so it cancels out."""

    def share(*kinds: Doing) -> float:
        return sum(doing in kinds for _, doing in doings) / len(doings)

    waited = share(*WAITS)
    return Part(seconds, waited, input=share(Doing.INPUT), gc=share(Doing.GC), queued=queued)


def _unwind_for(process: Process, seconds: float) -> Doings:
    doings: Doings = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and process.state():
        with ignoring(NoStack):
            frames = unwind(process)[process.pid]
            in_a_call = call_in_symbols([frame.function for frame in frames])
            line = telling_frame(program_stack(frames, process))
            doings.append((line, Doing.WAITING if in_a_call else Doing.CODE))
        time.sleep(_BETWEEN_PAUSES_S)
    return doings
