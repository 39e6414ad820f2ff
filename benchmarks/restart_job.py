"""One training loop for `ddp run`, `torchrun` and torchft, which logs the time of each step.

Under torchrun it saves and resumes as PyTorch's tutorials do, with `torch.save` on rank 0.
"""

import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import ddp
from ddp.bench.workload import adamw, mlp, stepper

CHECKPOINT_EVERY_S = 6.0
# As long as `ddp run` waits for a silent host. By default, Gloo would wait for half an hour.
TIMEOUT = timedelta(seconds=12)


def train(step: Callable[[], None], done: int, rank: int, after: Callable[[int], None]) -> None:
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    with (folder / "steps.log").open("a", buffering=1) as log:
        for number in range(done + 1, sys.maxsize):
            step()
            if rank == 0:
                print(time.time(), number, os.getpid(), file=log)
            after(number)


def with_ddp_run() -> None:
    rank = ddp.init().rank
    model = ddp.DistributedDataParallel(mlp(width))
    objects = {"model": model, "optimizer": (optimizer := adamw(model))}
    with ddp.Checkpoints(objects, every_minutes=CHECKPOINT_EVERY_S / 60) as saved:
        train(stepper(model, optimizer, rank), saved.steps, rank, lambda _: saved.step())


def with_torchrun() -> None:
    # Without keys of its own, a restarted rank can read a dead one's address from the store.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"{os.environ['TORCHELASTIC_RESTART_COUNT']} {size}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    model = torch.nn.parallel.DistributedDataParallel(mlp(width))
    optimizer, path, done, saved_at = adamw(model), folder / "saved.pt", 0, time.monotonic()
    if path.exists():
        weights, moments, done = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    def save_if_due(number: int) -> None:
        nonlocal saved_at
        if rank == 0 and time.monotonic() - saved_at > CHECKPOINT_EVERY_S:
            torch.save((model.state_dict(), optimizer.state_dict(), number), folder / "partial")
            (folder / "partial").replace(path)
            saved_at = time.monotonic()

    train(stepper(model, optimizer, rank), done, rank, save_if_due)


def with_torchft() -> None:
    """Each host is a replica of one rank. Survivors go on with their own shares of the batch."""
    import torchft

    module = mlp(width)
    optimizer = adamw(module)

    def load(state: dict[str, dict[str, object]]) -> None:
        module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(TIMEOUT),
        load_state_dict=load,
        state_dict=lambda: {"model": module.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=2,
        replica_id=(host := os.uname().nodename),
        timeout=TIMEOUT,
    )
    replica = int(host[1:]) - 1

    class Averaging(torchft.Optimizer):
        """It stands in for torchft's DDP wrapper, which raises when a peer times out."""

        def step(self, closure: None = None) -> None:
            gradients = [parameter.grad for parameter in module.parameters()]
            manager.allreduce(flat := torch.cat([each.view(-1) for each in gradients])).wait()
            for each, mean in zip(
                gradients, flat.split([g.numel() for g in gradients]), strict=True
            ):
                each.copy_(mean.view_as(each))
            super().step()

    attempt = stepper(module, Averaging(manager, optimizer), replica)

    def step() -> None:
        before = manager.current_step()
        while manager.current_step() == before:  # a step that fails is not counted
            attempt()

    train(step, 0, replica, lambda _: None)


folder, width = Path(sys.argv[1]), int(sys.argv[2])
if "TORCHFT_LIGHTHOUSE" in os.environ:
    with_torchft()
else:
    with_torchrun() if dist.is_torchelastic_launched() else with_ddp_run()
