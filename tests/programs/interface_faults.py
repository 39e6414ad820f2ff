"""Faults under other people's interfaces. In each, rank 1 is at fault."""

import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import ddp
from pauses import idle_pause


def stall():
    threading.Event().wait()  # stall


def train(model, optimizer, rank, fault):
    for step in range(5):
        if (rank, step) == (1, 3):
            fault()
        optimizer.zero_grad()
        model(torch.ones(2, 2)).sum().backward()
        optimizer.step()


def under_torch(fault, **options):
    ddp.torch_backend.init_process_group(**options)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    train(model, torch.optim.SGD(model.parameters()), dist.get_rank(), fault)


def stall_under_torch():
    under_torch(stall, timeout=timedelta(seconds=float(os.environ["TIMEOUT_S"])))


def exit_under_torch():
    under_torch(sys.exit)


def stall_under_horovod():
    import ddp.horovod as hvd

    hvd.init()
    model = torch.nn.Linear(2, 2)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    train(model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters())), hvd.rank(), stall)


def stall_behind_gloo():
    ddp.torch_backend.init_process_group()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    pair, rank = dist.new_group([1, 2], backend="gloo"), dist.get_rank()
    if rank == 1:
        stall()
    if rank == 2:
        dist.all_reduce(torch.ones(1), group=pair)
    dist.barrier()


def other_dtype_on_gloo():
    ddp.torch_backend.init_process_group()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dtype = torch.int32 if dist.get_rank() == 1 else torch.float32
    dist.all_reduce(torch.ones(1, dtype=dtype), group=dist.new_group(backend="gloo"))
    dist.barrier()


def slow_within_a_groups_timeout():
    ddp.torch_backend.init_process_group()
    patient = dist.new_group(timeout=timedelta(minutes=10))
    if dist.get_rank() == 1:
        idle_pause()
    dist.barrier(patient)


def timeouts_are_caught():
    """Each time, rank 1 comes only once rank 0 has given up."""
    import pytest

    ddp.torch_backend.init_process_group("gloo")
    second, rank = timedelta(seconds=1), dist.get_rank()
    calls = [
        (second, lambda group: dist.all_reduce(torch.ones(9), group=group, async_op=True).wait()),
        (second, lambda group: (dist.send if rank else dist.recv)(torch.ones(9), 1 - rank, group)),
    ]
    for number, (timeout, call) in enumerate(calls):
        group, sign = dist.new_group(timeout=timeout), Path(f"gave-up-{number}")
        while rank and not sign.exists():
            time.sleep(0.1)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="Rank 0 gave up" if rank else "Timed out"):
                call(group)
        sign.touch()
        dist.destroy_process_group(group)
        dist.all_reduce(total := torch.ones(1))
        assert total == 2


def gpu_never_answers():
    """With an event that stands in for CUDA's."""
    comm = ddp.init()
    from ddp.comm.paths import gpus

    class Event:
        def query(self):
            return comm.rank != 1

    gpus.wait_for(Event())
    comm.barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
