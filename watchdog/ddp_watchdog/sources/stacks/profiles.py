"""Samples a running rank and its loader's workers, to see on which lines their time goes."""

import functools
from concurrent.futures import ThreadPoolExecutor

from ddp_watchdog.diagnosis.running.reasons import lines_of
from ddp_watchdog.model.evidence import Frame, Stack
from ddp_watchdog.model.log import probe
from ddp_watchdog.model.trends import Doing, Profile
from ddp_watchdog.sources.stacks.calls import doing_in
from ddp_watchdog.system import cores, profiler
from ddp_watchdog.system.processes import Process

Doings = list[tuple[Frame | None, Doing]]

_MOST_PER_SECOND = 100
_MOST_WORKERS = 2
_WORKER_NAME = "pt_data_worker"


def profile_rank(process: Process, seconds: float, samples: int) -> tuple[Profile, Doings]:
    """Take about that many samples, and return their sum and the rank's own in order of time."""
    per_second = min(samples / seconds, _MOST_PER_SECOND)
    workers = [child for child in process.descendants() if child.name == _WORKER_NAME]
    contention = cores.Contention(process)
    classify = functools.cache(doing_in)

    def record(member: Process) -> list[Stack]:
        return profiler.record(member, seconds, per_second / (1 if member is process else 2))

    with ThreadPoolExecutor() as pool:
        own, *of_workers = pool.map(record, [process, *workers[:_MOST_WORKERS]])
    doings = list(map(classify, own))
    in_workers = (classify(stack) for stacks in of_workers for stack in stacks)
    profile = Profile(
        lines=lines_of(doings),
        worker_lines=lines_of([doing for doing in in_workers if doing[1] is Doing.INPUT]),
        cores=cores.allowed_cores(process),
        contender=probe(contention.busiest_other, None),
        throttled=probe(contention.throttled, 0.0),
    )
    return profile, doings
