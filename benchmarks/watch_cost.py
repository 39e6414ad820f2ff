"""What watching costs a call, a training step and the host.

ddp watch -- mpirun -n 2 python benchmarks/watch_cost.py    (with the compiled recorder)
mpirun -n 2 python -m ddp.watch benchmarks/watch_cost.py    (in Python alone)

Watched and plain calls take turns in one job: the plain ones are the wrappers' `__wrapped__`.
Under `ddp watch` those still pass through the preloaded library, though it does not record them.
"""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from mpi4py import MPI

from ddp.bench.workload import BATCH, FEATURES, mlp
from ddp_watchdog.journal.folder import JournalFolder

WORLD, ROUNDS = MPI.COMM_WORLD, 41
VALUES, OTHERS = np.zeros(1, "f4"), np.zeros(1, "f4")
PEER = 1 - WORLD.rank


def method(cls: type, name: str, watched: bool) -> Any:
    return getattr(cls, name) if watched else getattr(cls, name).__wrapped__


def workloads(watched: bool) -> dict[str, tuple[int, Callable[[], object]]]:
    """For each: how many MPI calls it makes, and a function that makes them."""
    names = "Barrier", "Allreduce", "allreduce", "Send", "Recv", "Isend", "Irecv"
    barrier, reduce, pickled, send, recv, isend, irecv = (
        method(MPI.Comm, n, watched) for n in names
    )
    wait = method(MPI.Request, "Wait", watched)
    typed = [VALUES, MPI.FLOAT]
    bare = method(MPI.Comm, "Barrier", False)
    relay = (lambda comm, *args, **kwargs: bare(comm, *args, **kwargs)) if watched else bare
    return {
        "(an empty Python wrapper)": (1, lambda: relay(WORLD)),
        "Barrier": (1, lambda: barrier(WORLD)),
        "Allreduce, 4 B": (1, lambda: reduce(WORLD, MPI.IN_PLACE, VALUES)),
        "Allreduce, [array, type]": (1, lambda: reduce(WORLD, MPI.IN_PLACE, typed)),
        "allreduce, pickled": (1, lambda: pickled(WORLD, 1)),
        "Send, Recv": (2, lambda: (send(WORLD, VALUES, PEER), recv(WORLD, OTHERS, PEER))),
        "Isend, Irecv, Wait": (
            4,
            lambda: [wait(r) for r in (irecv(WORLD, OTHERS, PEER), isend(WORLD, VALUES, PEER))],
        ),
    }


def seconds(work: Callable[[], object], repeats: int) -> float:
    WORLD.Barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - started) / repeats


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, allreduce: Any) -> None:
    optimizer.zero_grad()
    model(torch.randn(BATCH, FEATURES)).square().mean().backward()
    for parameter in model.parameters():
        allreduce(WORLD, MPI.IN_PLACE, parameter.grad)
    optimizer.step()


def say(line: str) -> None:
    if WORLD.rank == 0:
        print(line, flush=True)


def main() -> None:
    torch.set_num_threads(1)
    plain, watched = workloads(False), workloads(True)
    for name, (calls, _) in plain.items():
        pairs = [
            [seconds(w[name][1], 2000) / calls for w in (plain, watched)] for _ in range(ROUNDS)
        ]
        base, added = (
            statistics.median(x) for x in zip(*((a, b - a) for a, b in pairs), strict=True)
        )
        say(f"{name:26} {1e6 * base:5.2f} us plain, {1e6 * added:5.2f} us added")

    (journals,) = [s for s in JournalFolder.on_this_host() if s.files(os.getpid()).journal.exists()]
    (sentinel,) = [
        p for p in psutil.process_iter(["cmdline"]) if str(journals.path) in p.info["cmdline"]
    ]

    def usage() -> tuple[float, float, int]:
        evidence = sum(file.stat().st_size for file in journals.path.iterdir())
        return time.perf_counter(), sum(sentinel.cpu_times()[:4]), evidence

    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    allreduces = [method(MPI.Comm, "Allreduce", watched) for watched in (False, True)]
    steps = [functools.partial(train_step, model, optimizer, allreduce) for allreduce in allreduces]
    seconds(steps[1], 3)
    before, ratios = usage(), []
    for round_number in range(10 * ROUNDS):
        order = (0, 1) if round_number % 2 else (1, 0)
        times = {index: seconds(steps[index], 1) for index in order}
        ratios.append(times[1] / times[0] - 1)
    after = usage()
    error = 1.25 * statistics.stdev(ratios) / len(ratios) ** 0.5
    say(f"training step              {statistics.median(ratios):+.2%} (standard error {error:.2%})")
    share, memory = (after[1] - before[1]) / (after[0] - before[0]), sentinel.memory_info().rss
    say(f"sentinel                   {share:.2%} of a core, {memory / 1e6:.0f} MB resident")
    later_s = after[0] - before[0]
    say(f"evidence                   {before[2]:,} B, and {after[2]:,} B {later_s:.0f} s later")


if __name__ == "__main__":
    main()
