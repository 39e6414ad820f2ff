"""What `ddp watch` adds to PyTorch DDP on Gloo: `ddp watch -- torchrun ... torchrun_cost.py`.

Watched and plain rounds take turns in one job. For a plain one, our kernels are taken out of torch,
and our hooks find no loop to report to.
"""

import statistics
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist

from ddp.bench.workload import adamw, stepper
from ddp_watchdog.recorders.torch_distributed import operators
from ddp_watchdog.recorders.torch_distributed.recorder import Recorder
from ddp_watchdog.recorders.torch_distributed.training import hooks
from ddp_watchdog.recorders.torch_distributed.training.loop import Loop
from peers.models import MODELS

_PLAIN_WAIT, _PLAIN_END = dist.Work.wait, dist.ProcessGroup._end_coalescing
_CALLS = 200
_STEPS = 400


def set_watched(watched: bool) -> None:
    while operators._libraries:
        operators._libraries.pop()._destroy()
    dist.Work.wait, dist.ProcessGroup._end_coalescing = _PLAIN_WAIT, _PLAIN_END
    Loop.current = Recorder.current.loop if watched else None
    if watched:
        operators.intercept(lambda: Recorder.current)


def paired(work: Callable[[], object], pairs: int) -> list[dict[bool, float]]:
    rounds = []
    for number in range(pairs):
        seconds = {}
        for watched in (True, False) if number % 2 else (False, True):
            set_watched(watched)
            dist.barrier()
            started = time.perf_counter()
            work()
            seconds[watched] = time.perf_counter() - started
        rounds.append(seconds)
    return rounds


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


dist.init_process_group("gloo")
assert Recorder.current, "Start it with `ddp watch`."
alone, one = dist.new_subgroups(1)[0], torch.ones(1)
# Between two ranks, Gloo's own swings of a millisecond would hide it.
rounds = paired(lambda: [dist.all_reduce(one, group=alone) for _ in range(_CALLS)], 41)
plain_us = statistics.median(r[False] for r in rounds) / _CALLS * 1e6
added_us = statistics.median(r[True] - r[False] for r in rounds) / _CALLS * 1e6
say(f"all_reduce in a group of one: {plain_us:.0f} us plain, {added_us:.0f} us added")

build, shape = MODELS["mlp"]
set_watched(True)
model = torch.nn.parallel.DistributedDataParallel(build())
step = stepper(model, adamw(model), dist.get_rank(), shape)
paired(step, 3)
thread_log = Recorder.current.journal.thread_log()
set_watched(True)
before = thread_log.number
step()
calls, rounds = thread_log.number - before, paired(step, 400)
step_s = statistics.median(r[False] for r in rounds)
say(f"{calls} calls in a step of {step_s * 1e3:.0f} ms: {calls * added_us / 1e6 / step_s:.2%}")
shares = [r[True] / r[False] - 1 for r in rounds]
error = 1.25 * statistics.stdev(shares) / len(shares) ** 0.5  # of a median
say(f"training step: {statistics.median(shares):+.2%} (standard error {error:.2%})")

# A median passes over the few steps that make a digest, so add up the time inside the hooks too.
inside_s = 0.0


def timed_report(*arguments: object, report: Callable[..., None] = hooks.report) -> None:
    global inside_s
    started = time.perf_counter()
    report(*arguments)
    inside_s += time.perf_counter() - started


set_watched(True)
hooks.report = timed_report
folder = str(Loop.current.watchdog.scratch)
(sentinel,) = [p for p in psutil.process_iter(["cmdline"]) if folder in p.info["cmdline"]]
for _ in range(3):
    inside_s, started, used_s = 0.0, time.perf_counter(), sum(sentinel.cpu_times()[:4])
    for _ in range(_STEPS):
        step()
    length_s = time.perf_counter() - started
    ((replica, _),) = Loop.current.replicas.values()
    say(
        f"{_STEPS} steps: {inside_s / length_s:.2%} in the hooks, with a digest every "
        f"{replica._schedule.every}; the sentinel uses "
        f"{(sum(sentinel.cpu_times()[:4]) - used_s) / length_s:.2%} of a core and "
        f"{sentinel.memory_info().rss / 1e6:.1f} MB"
    )
dist.destroy_process_group()
