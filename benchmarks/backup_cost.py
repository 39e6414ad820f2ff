"""The share of a step that the backup in memory takes: ddp run -n 2 -- python backup_cost.py

Each step is timed. Those that a copy or its transfer to a partner touched are compared with the
others. Where every step would have a copy, the copies are held back in every other block of steps.
"""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

import ddp
from ddp.bench.workload import adamw, mlp, stepper
from ddp_watchdog.launch.settings import BACKUP
from peers.models import MODELS, ROWS

_WARM_UP, _BLOCK = 8, 10
_FEWEST_COPIES, _FEWEST_STEPS, _SHORTEST_S = 3, 4 * _BLOCK, 8.0

comm = ddp.init()


class Step(NamedTuple):
    seconds: float
    has_copy: bool
    is_touched: bool


def timed_steps(step: Callable[[], None], saved: ddp.Checkpoints, holds_back: bool) -> list[Step]:
    backup = saved._saver.backup
    steps: list[Step] = []
    while True:
        backup.due &= not (holds_back and len(steps) // _BLOCK % 2)
        thread = backup._partners and backup._partners._thread
        has_copy, is_sending = backup.due, bool(thread and thread.is_alive())
        started = time.perf_counter()
        step()
        saved.step()
        mine = torch.tensor([time.perf_counter() - started, is_sending])
        seconds, any_sends = comm.allreduce(mine, op="max").tolist()
        steps.append(Step(seconds, has_copy, has_copy or bool(any_sends)))
        # The first two copies into each slot pay for its pages, and are left out.
        copies = [n for n, each in enumerate(steps) if each.has_copy][4:]
        if has_copy and len(steps) > _FEWEST_STEPS + _WARM_UP and copies:
            # Whole periods: from the first copy after the warm-up, to just before this one.
            periods = steps[next(n for n in copies if n >= _WARM_UP) : -1]
            is_long = sum(each.seconds for each in periods) > _SHORTEST_S
            if is_long and sum(each.has_copy for each in periods) >= _FEWEST_COPIES:
                return periods


def measure(build: Callable[[], nn.Module], shape: tuple[int, ...], sharded: bool) -> str:
    model = ddp.DistributedDataParallel(build())
    optimizer = adamw(model)
    if sharded:
        optimizer = ddp.ShardedOptimizer(model, torch.optim.AdamW, fused=True)
    step = stepper(model, optimizer, comm.rank, shape)
    folder = os.path.join(os.environ["DDP_RUN_DIR"], "checkpoints")
    is_small = sum(parameter.nbytes for parameter in model.parameters()) < 2 << 20
    holds_back = is_small or os.environ[BACKUP] == "every-step"
    with ddp.Checkpoints({"model": model, "optimizer": optimizer}, folder=folder) as saved:
        steps = timed_steps(step, saved, holds_back)
    if comm.rank == 0:
        shutil.rmtree(folder)
    calm_s = statistics.mean(each.seconds for each in steps if not each.is_touched)
    copies = sum(each.has_copy for each in steps)
    copy_s = sum(each.seconds - calm_s for each in steps if each.is_touched) / copies
    every = 1 if holds_back else len(steps) / copies
    return (
        f"step {calm_s * 1e3:.1f} ms, copy {copy_s * 1e3:.2f} ms, every {every:.1f} steps: "
        f"{copy_s / every / calm_s:.1%}"
    )


models = {"small mlp": (lambda: mlp(256), ROWS)}
models |= {name: MODELS[name] for name in ("mlp", "transformer", "resnet")}
for name, (build, shape) in models.items():
    for sharded, mode in ((False, "auto"), (True, "auto"), (True, "every-step")):
        os.environ[BACKUP] = mode
        result = measure(build, shape, sharded)
        if comm.rank == 0:
            print(f"{name}, {'sharded' if sharded else 'plain'}, {mode}: {result}", flush=True)
