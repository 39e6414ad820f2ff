"""What `ddp watch` adds to PyTorch DDP on Gloo: `ddp watch -- torchrun ... torchrun_cost.py`.

Watched and plain rounds take turns in one job. For a plain one, our kernels are taken out of torch.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ddp.bench.workload import adamw, stepper
from ddp_watchdog.recorders.torch_distributed import operators
from ddp_watchdog.recorders.torch_distributed.recorder import Recorder
from peers.models import MODELS

_PLAIN_WAIT, _PLAIN_END = dist.Work.wait, dist.ProcessGroup._end_coalescing
_CALLS = 200


def set_watched(watched: bool) -> None:
    while operators._libraries:
        operators._libraries.pop()._destroy()
    dist.Work.wait, dist.ProcessGroup._end_coalescing = _PLAIN_WAIT, _PLAIN_END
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
dist.destroy_process_group()
