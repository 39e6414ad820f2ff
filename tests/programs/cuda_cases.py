"""The library on GPUs equals one process. Ranks may share one GPU."""

import copy
import threading
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import ddp
import ddp.horovod as hvd
from cases import run_cases
from ddp.comm.paths import choice, gpus
from ddp.comm.paths.library_path import LibraryPath
from ddp.sync.averaging.gpu_buffer import GpuBuffer
from twins import (
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    comm,
    mlp,
    on_both_paths,
    shares,
    train_both,
    wrap,
)

TF32 = 1e-3  # a GPU may multiply in that format, which rounds each factor by 2**-11
SLOW = 200_000_000  # cycles, which is about a tenth of a second


def batch(*shape):
    return [x.to(comm.device) for x in shares(*shape)]


def case_collectives():
    mine = torch.full([100_000, 2], comm.rank + 1.0, device=comm.device)
    assert comm.device.type == "cuda"
    assert comm.allgather(mine)[:, 0, 0].tolist() == list(range(1, comm.size + 1))
    assert comm.allreduce(mine[:, 0]).eq(sum(range(comm.size + 1))).all()
    assert comm.broadcast(mine.bfloat16())[0, 1] == 1


def case_gradients():
    train_both(mlp(6, 600, 700, 2).to(comm.device), batch=batch, tolerance=TF32)


def case_a_bucket_waits_for_the_kernels_that_fill_it():
    plain = mlp().to(comm.device)
    wrapped = wrap(plain)
    wrapped.module[-2].weight.register_hook(lambda _: torch.cuda._sleep(SLOW))
    train_both(plain, wrapped, batch, tolerance=TF32)


def case_gradients_are_wrong_without_either_wait_for_a_stream():
    """This tests the tests: a device that ran kernels at once would hide a missing wait."""
    if not choice.paths_of(comm._group).library:
        return  # over MPI, the host itself waits

    def is_right(fills_slowly=False):
        wrapped = ddp.DistributedDataParallel(nn.Linear(6, 1, bias=False).to(comm.device))
        wrapped.module.weight.register_hook(lambda _: torch.cuda._sleep(SLOW * fills_slowly))
        parts = batch()
        wrapped(parts[comm.rank]).sum().backward()
        found = wrapped.module.weight.grad[0].cpu()
        torch.cuda.synchronize()
        return torch.allclose(found, sum(parts).sum(0).cpu() / comm.size, atol=10 * TF32)

    def seal_without_an_event(buffer, seal=GpuBuffer.seal):
        seal(buffer)
        buffer._filled = torch.cuda.Event()

    def start_slowly(buffer, *arguments, start=GpuBuffer.start):
        with torch.cuda.stream(gpus.side_stream(comm.device)):
            torch.cuda._sleep(SLOW)
        start(buffer, *arguments)

    assert is_right(fills_slowly=True)
    with mock.patch.object(GpuBuffer, "seal", seal_without_an_event):
        assert not is_right(fills_slowly=True)
    with mock.patch.object(GpuBuffer, "start", start_slowly):
        assert is_right()
        with mock.patch.object(GpuBuffer, "finish"):
            assert not is_right()


def case_two_threads_launch_their_kernels_in_one_order():
    """Left alone, rank 0 would launch batch norm's kernel first, and rank 1 the bucket's."""
    plain = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 2))
    synced = ddp.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain.to(comm.device)))
    wrapped, parts = ddp.DistributedDataParallel(synced, bucket_cap_mb=1e-5), batch()

    def run_late(*arguments, run=LibraryPath._run):
        is_for_buckets = threading.current_thread().name.startswith("ddp-")
        time.sleep(0.1 * (is_for_buckets == (comm.rank == 0)))
        run(*arguments)

    loss = wrapped(parts[comm.rank]).square().mean()
    with mock.patch.object(LibraryPath, "_run", run_late):
        loss.backward()
    plain(torch.cat(parts)).square().mean().backward()
    assert_same_gradients(plain, wrapped, TF32)


def case_on_nccl_the_host_runs_ahead_of_the_gpu():
    model, x = wrap(mlp(6, 600, 700, 2).to(comm.device)), batch()[comm.rank]
    optimizer = ddp.ShardedOptimizer(model, torch.optim.SGD, lr=0.1)
    for step in range(1, 7):  # the replicas are compared after steps 1, 2, 4 and 8
        torch.cuda._sleep(2_000_000_000 * (step == 6))
        optimizer.zero_grad()
        model(x).sum().backward()
        comm.allreduce(x.sum())
        optimizer.step()
    assert not (choice.paths_of(comm._group).library and torch.cuda.current_stream().query())


def case_batch_norm():
    plain, parts = nn.BatchNorm1d(6).to(comm.device), batch()
    synced = ddp.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    torch.testing.assert_close(
        synced(parts[comm.rank]), plain(torch.cat(parts)).split(3)[comm.rank]
    )


def one_step_of(plain, model, optimizer):
    backward_both(plain, model, batch())
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    optimizer.step()
    assert_same_weights(plain, model, 1e-3)


def case_sharded_optimizer():
    model = wrap(plain := mlp().to(comm.device))
    one_step_of(plain, model, ddp.ShardedOptimizer(model, torch.optim.SGD, True, lr=0.1))


def case_horovod():
    hvd.init()
    model = copy.deepcopy(plain := mlp().to(comm.device))
    one_step_of(plain, model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1)))


def case_pytorchs_wrapper_on_our_backend():
    if not dist.is_initialized():
        ddp.torch_backend.init_process_group()
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(plain := mlp().to(comm.device)))
    one_step_of(plain, model, torch.optim.SGD(model.parameters(), lr=0.1))


if __name__ == "__main__":
    run_cases(globals(), on_both_paths())
