"""What `ddp watch` adds to training on Gloo: `ddp watch -- torchrun ... torchrun_cost.py`.

Watched and plain rounds take turns in one job. For a plain one, our kernels are taken out of torch,
and our hooks find no loop to report to.
"""

import statistics
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ddp.bench.workload import stepper
from ddp_watchdog.recorders.torch_distributed import operators
from ddp_watchdog.recorders.torch_distributed.recorder import Recorder
from ddp_watchdog.recorders.torch_distributed.training import hooks
from ddp_watchdog.recorders.torch_distributed.training.loop import Loop
from peers.models import MODELS, STACK_ROWS, FeedForwardStack

_PLAIN_WAIT = dist.Work.wait
_PLAIN_BATCH = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing
_CALLS = 200
_STEPS = 400


def set_watched(watched: bool) -> None:
    while operators._libraries:
        operators._libraries.pop()._destroy()
    dist.Work.wait = _PLAIN_WAIT
    dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing = _PLAIN_BATCH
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


def compare_steps(
    name: str, model: nn.Module, shape: tuple[int, ...], seed: int, pairs: int
) -> Callable[[], None]:
    # A fused optimizer cannot take sharded and plain tensors together.
    kinds = dict.fromkeys(map(type, model.parameters()))
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    step = stepper(model, torch.optim.AdamW(groups, fused=True), seed, shape)
    paired(step, 3)
    set_watched(True)
    channel = Recorder.current.groups.find(dist.group.WORLD, "cpu").channel
    before = channel.entered
    step()
    calls, rounds = channel.entered - before, paired(step, pairs)
    step_s = statistics.median(r[False] for r in rounds)
    shares = [r[True] / r[False] - 1 for r in rounds]
    error = 1.25 * statistics.stdev(shares) / len(shares) ** 0.5  # of a median
    say(
        f"{name}: {calls} calls in a step of {step_s * 1e3:.0f} ms, which watching changes by "
        f"{statistics.median(shares):+.2%} (standard error {error:.2%})"
    )
    set_watched(True)
    return step


mesh = init_device_mesh("cpu", (dist.get_world_size(),))
set_watched(True)
torch.manual_seed(0)
sharded, split = FeedForwardStack(), FeedForwardStack()
for module in (*sharded.blocks, sharded):
    fully_shard(module, mesh=mesh)
for block in split.blocks:
    parallelize_module(block, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
compare_steps("FSDP", sharded, STACK_ROWS, seed=dist.get_rank(), pairs=100)
compare_steps("tensor parallel", split, STACK_ROWS, seed=0, pairs=100)  # all take one batch
build, shape = MODELS["mlp"]
wrapped = nn.parallel.DistributedDataParallel(build())
step = compare_steps("PyTorch DDP", wrapped, shape, seed=dist.get_rank(), pairs=400)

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
