"""Time the pause for a checkpoint against torch.save of the same state, interleaved in one job.

mpirun -n 2 python benchmarks/checkpoint_pause.py
"""

import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import ddp

WIDTH, LAYERS, ROUNDS = 4096, 6, 7


def timed(comm: ddp.Communicator, action: Callable[[], None]) -> float:
    comm.barrier()
    started = time.perf_counter()
    action()
    return comm.allreduce(torch.tensor(time.perf_counter() - started), op="max").item()


def compare(comm: ddp.Communicator, sharded: bool, folder: Path) -> str:
    model = ddp.DistributedDataParallel(
        nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if sharded:
        optimizer = ddp.ShardedOptimizer(model, torch.optim.AdamW, fused=True)
    model(torch.randn(2, WIDTH)).sum().backward()
    optimizer.step()
    whole = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}

    def plain_save() -> None:
        if comm.rank == 0:
            torch.save(whole, folder / "plain.pt")

    theirs, ours = [], []
    for number in range(ROUNDS):
        theirs.append(timed(comm, plain_save))
        if comm.rank == 0:
            (folder / "plain.pt").unlink()
        objects = {"model": model, "optimizer": optimizer}
        with ddp.Checkpoints(objects, folder=folder / f"{sharded}-{number}") as checkpoints:
            ours.append(timed(comm, checkpoints.save))
        if comm.rank == 0:
            shutil.rmtree(folder / f"{sharded}-{number}")
    low, middle, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=True))
    return (
        f"{sum(p.numel() for p in model.parameters()):,} parameters, {type(optimizer).__name__}: "
        f"pause {statistics.median(ours):.2f} s, torch.save {statistics.median(theirs):.2f} s, "
        f"ratio {middle:.2f} ({low:.2f}-{high:.2f})"
    )


def main() -> None:
    comm = ddp.init()
    folder = Path(f"checkpoint-pause-{comm.broadcast(torch.tensor(time.time_ns()))}")
    folder.mkdir(exist_ok=True)
    for sharded in (False, True):
        result = compare(comm, sharded, folder)
        if comm.rank == 0:
            print(result, flush=True)
    if comm.rank == 0:
        folder.rmdir()


if __name__ == "__main__":
    main()
