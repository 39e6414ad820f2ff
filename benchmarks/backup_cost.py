"""The share of a step that the backup in memory takes: ddp run -n 2 -- python backup_cost.py

It is below the noise between two steps, so the time inside it is added up, on the slower rank.
On several hosts, the whole time of each transfer to a partner is added too, although the training
goes on meanwhile. So the figure is an upper bound.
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
from ddp.checkpoint.partners import Partners  # noqa: E402

_SECONDS, _WARM_UP = {"auto": 20, "every-step": 4}, 6
_after_step, copies_s = Backup.after_step, list[float]()
_transfer, transfers_s = Partners._transfer, list[float]()


def timed(backup: Backup, step: int) -> None:
    started = time.perf_counter()
    _after_step(backup, step)
    copies_s.append(time.perf_counter() - started)


def timed_transfer(partners: Partners, step: int, own: memoryview) -> None:
    started = time.perf_counter()
    _transfer(partners, step, own)
    transfers_s.append(time.perf_counter() - started)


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
            transfers_s.clear()
            started = time.perf_counter()
            for _ in range(steps):
                step()
                saved.step()
            return comm.allreduce(torch.tensor(time.perf_counter() - started), op="max").item()

        run(_WARM_UP)
        steps = round(_SECONDS[os.environ[BACKUP]] * _WARM_UP / run(_WARM_UP))
        all_s = run(steps)
        inside_s = comm.allreduce(torch.tensor(sum(copies_s)), op="max").item()
        sending_s = comm.allreduce(torch.tensor(float(sum(transfers_s))), op="max").item()
        sent = len(transfers_s)
    if comm.rank == 0:
        shutil.rmtree(folder)
    training_s = all_s - inside_s
    text = f"step {training_s / steps * 1e3:.1f} ms, {len(copies_s)} copies in {steps} steps"
    text += f": {inside_s / training_s:.1%}"
    return (
        f"{text}; with {sent} transfers: {(inside_s + sending_s) / training_s:.1%}"
        if sent
        else text
    )


Backup.after_step, Partners._transfer = timed, timed_transfer
models = {"small mlp": (lambda: mlp(256), ROWS)}
models |= {name: MODELS[name] for name in ("mlp", "transformer", "resnet")}
for name, (build, shape) in models.items():
    for sharded, mode in ((False, "auto"), (True, "auto"), (True, "every-step")):
        os.environ[BACKUP] = mode
        result = measure(build, shape, sharded)
        if comm.rank == 0:
            print(f"{name}, {'sharded' if sharded else 'plain'}, {mode}: {result}", flush=True)
