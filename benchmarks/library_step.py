"""A step of ours beside PyTorch DDP, on the same library: ddp run -n 2 -- python FILE nccl|gloo"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import ddp
from ddp.bench.workload import adamw, stepper
from peers.models import MODELS

ROUNDS = 11
STEPS = 5

library = sys.argv[1]
comm = ddp.init(data_path=library)
device = comm.device if library == "nccl" else torch.device("cpu")
store = dist.TCPStore("127.0.0.1", 0, is_master=True) if comm.rank == 0 else None
port = int(comm.broadcast(torch.tensor(store.port if store else 0)))
store = store or dist.TCPStore("127.0.0.1", port)
dist.init_process_group(library, store=store, rank=comm.rank, world_size=comm.size)


def seconds(step: Callable[[], None]) -> float:
    comm.barrier()
    started = time.perf_counter()
    for _ in range(STEPS):
        step()  # which ends by waiting for the device
    return comm.allreduce(torch.tensor(time.perf_counter() - started), "max").item() / STEPS


for name in ("mlp", "transformer", "resnet"):
    build, shape = MODELS[name]
    models = (
        ddp.DistributedDataParallel(build().to(device)),
        torch.nn.parallel.DistributedDataParallel(build().to(device), gradient_as_bucket_view=True),
    )
    steps = [stepper(model, adamw(model), comm.rank, shape) for model in models]
    rounds = [[*map(seconds, steps)] for _ in range(ROUNDS + 1)][1:]
    low, middle, high = statistics.quantiles(theirs / ours for ours, theirs in rounds)
    if comm.rank == 0:
        step_ms = 1e3 * statistics.median(ours for ours, _ in rounds)
        ratio = f"{middle:.2f} ({low:.2f}-{high:.2f})"
        print(f"{name}: {step_ms:.1f} ms, speed over PyTorch DDP on {library} {ratio}", flush=True)
dist.destroy_process_group()
