"""The share of a step that the backup in memory takes: ddp run -n 2 -- python backup_cost.py

It is below the noise between two steps, so the time inside it is added up, on the slower rank.
"""

import os
import shutil
import time
from collections.abc import Callable

import torch
from torch import nn

import ddp
from ddp.bench.workload import adamw, mlp, stepper
from ddp_watchdog.launch.settings import BACKUP
from peers.models import MODELS, ROWS

comm = ddp.init()  # before the import below, which would start MPI without it

from ddp.checkpoint.backup import Backup  # noqa: E402

_SECONDS, _WARM_UP = 8, 6
_after_step, copies_s = Backup.after_step, list[float]()


def timed(backup: Backup, step: int) -> None:
    started = time.perf_counter()
    _after_step(backup, step)
    copies_s.append(time.perf_counter() - started)


def measure(build: Callable[[], nn.Module], shape: tuple[int, ...], sharded: bool) -> str:
    model = ddp.DistributedDataParallel(build())
    optimizer = adamw(model)
    if sharded:
        optimizer = ddp.ShardedOptimizer(model, torch.optim.AdamW, fused=True)
    step = stepper(model, optimizer, comm.rank, shape)
    folder = os.path.join(os.environ["DDP_RUN_DIR"], "checkpoints")
    with ddp.Checkpoints({"model": model, "optimizer": optimizer}, folder=folder) as saved:

        def run(steps: int) -> float:
            copies_s.clear()
            started = time.perf_counter()
            for _ in range(steps):
                step()
                saved.step()
            return comm.allreduce(torch.tensor(time.perf_counter() - started), op="max").item()

        run(_WARM_UP)
        steps = round(_SECONDS * _WARM_UP / run(_WARM_UP))
        all_s = run(steps)
        inside_s = comm.allreduce(torch.tensor(sum(copies_s)), op="max").item()
    if comm.rank == 0:
        shutil.rmtree(folder)
    return (
        f"step {(all_s - inside_s) / steps * 1e3:.1f} ms, copy {inside_s / len(copies_s) * 1e3:.2f}"
        f" ms, every {steps / len(copies_s):.1f} steps: {inside_s / (all_s - inside_s):.1%}"
    )


Backup.after_step = timed
models = {"small mlp": (lambda: mlp(256), ROWS)}
models |= {name: MODELS[name] for name in ("mlp", "transformer", "resnet")}
for name, (build, shape) in models.items():
    for sharded, mode in ((False, "auto"), (True, "auto"), (True, "every-step")):
        os.environ[BACKUP] = mode
        result = measure(build, shape, sharded)
        if comm.rank == 0:
            print(f"{name}, {'sharded' if sharded else 'plain'}, {mode}: {result}", flush=True)
