"""Time a training step under mpi-ddp and under PyTorch DDP with Gloo, interleaved in one job.

mpirun -n 2 python benchmarks/step_time.py
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import ddp

FEATURES, WIDTH, CLASSES, BATCH = 784, 2048, 10, 32
PEERS = ("PyTorch DDP, defaults", "PyTorch DDP, gradient_as_bucket_view")


def mlp() -> nn.Module:
    torch.manual_seed(0)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU(), *hidden, nn.Linear(WIDTH, CLASSES))


def contenders() -> dict[str, tuple[nn.Module, torch.optim.Optimizer]]:
    models: dict[str, nn.Module] = {
        PEERS[0]: nn.parallel.DistributedDataParallel(mlp()),
        PEERS[1]: nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True),
        "no sync (the limit for a wrapper)": mlp(),
        "mpi-ddp": ddp.DistributedDataParallel(mlp()),
    }
    entries = {
        name: (model, torch.optim.AdamW(model.parameters(), fused=True))
        for name, model in models.items()
    }
    for name, share in (("sharded", False), ("sharded, shared weights", True)):
        model = ddp.DistributedDataParallel(mlp())
        optimizer = ddp.ShardedOptimizer(model, torch.optim.AdamW, share, fused=True)
        entries[f"mpi-ddp, {name}"] = (model, optimizer)
    return entries


def stepper(model: nn.Module, optimizer: torch.optim.Optimizer, rank: int) -> Callable[[], None]:
    # Fresh noise each step: a memorised batch would leave denormal numbers in the optimizer.
    noise = torch.Generator().manual_seed(rank)

    def step() -> None:
        inputs = torch.randn(BATCH, FEATURES, generator=noise)
        labels = torch.randint(CLASSES, (BATCH,), generator=noise)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def start_gloo(comm: ddp.Communicator) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    job = comm.broadcast(torch.tensor([os.getpid(), time.time_ns()])).tolist()
    store = dist.FileStore(f"{tempfile.gettempdir()}/gloo-{job[0]}-{job[1]}", comm.size)
    dist.init_process_group("gloo", store=store, rank=comm.rank, world_size=comm.size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--steps", type=int, default=5, help="timed steps a round")
    options = parser.parse_args()

    comm = ddp.init()
    start_gloo(comm)
    steps = {name: stepper(*entry, comm.rank) for name, entry in contenders().items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(options.rounds):
        for name, step in steps.items():
            step()
            step()
            comm.barrier()
            started = time.perf_counter()
            for _ in range(options.steps):
                step()
            slowest = comm.allreduce(torch.tensor(time.perf_counter() - started), op="max")
            times[name].append(1000 * slowest.item() / options.steps)
    dist.destroy_process_group()

    if comm.rank == 0:
        size = sum(parameter.numel() for parameter in mlp().parameters())
        print(f"{size:,} parameters, {comm.size} ranks x {torch.get_num_threads()} threads")
        peer = times[min(PEERS, key=lambda name: statistics.median(times[name]))]
        print(f"{'':38}{'ms a step':>10}  speed-up over the faster peer: median (quartiles)")
        for name, mine in times.items():
            ratios = [theirs / ours for theirs, ours in zip(peer, mine, strict=True)]
            low, middle, high = statistics.quantiles(ratios)
            print(f"{name:38}{statistics.median(mine):10.1f}  {middle:.2f} ({low:.2f}-{high:.2f})")


if __name__ == "__main__":
    main()
