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
from ddp.comm.paths.tcp_ring import RingPath
from ddp.session import current_session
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


def join_our_backend():
    if not dist.is_initialized():
        ddp.torch_backend.init_process_group()


def case_collectives():
    mine = torch.full([100_000, 2], comm.rank + 1.0, device=comm.device)
    assert comm.device.type == "cuda"
    assert comm.allgather(mine)[:, 0, 0].tolist() == list(range(1, comm.size + 1))
    assert comm.allreduce(mine[:, 0]).eq(sum(range(comm.size + 1))).all()
    assert comm.broadcast(mine.bfloat16())[0, 1] == 1


def case_the_tcp_ring_takes_a_gpus_tensor_through_the_host():
    """Only a CUDA-aware MPI leaves the ring such a tensor, so this gives it one directly."""
    ring = RingPath(comm._group.mpi)
    for dtype, is_inference in ((torch.float32, False), (torch.bfloat16, True)):
        with torch.inference_mode(is_inference):
            mine = torch.zeros(500_000, dtype=dtype, device=comm.device)
            torch.cuda._sleep(SLOW)
            mine += comm.rank + 1
            ring.allreduce(mine, "mean")
        assert mine.eq((comm.size + 1) / 2).all()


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


def case_a_loader_has_workers_although_the_default_device_is_the_gpu():
    samples = [float(number) for number in range(8)]
    with comm.device:
        seen = torch.cat([batch.data for batch in ddp.DataLoader(samples, 4, num_workers=1)])
    assert sorted(comm.allgather(seen).flatten().tolist()) == samples


def case_a_resume_repeats_what_is_drawn_on_the_gpu_and_leaves_tensors_there():
    class Noise(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.rand(2, device=comm.device)

    def run(folder, last_step):
        torch.manual_seed(0)
        own, loader = {"sum": torch.zeros(2, device=comm.device)}, ddp.DataLoader(Noise(), 4)
        with ddp.Checkpoints({"own": own, "loader": loader}, folder=folder) as checkpoints:
            for share in (epoch := iter(loader)):
                own["sum"] += share.data.sum(0) * torch.rand(2, device=comm.device)
                checkpoints.step()
                if share.step == last_step:
                    break
        epoch.close()  # only now, or the checkpoint would take the epoch as finished
        return own["sum"]

    variant = current_session().world.job.may_share_memory
    run(f"parts-{variant}", 1)
    assert run(f"parts-{variant}", 3).equal(run(f"whole-{variant}", 3))


def case_a_futures_callback_is_waited_for_on_any_stream():
    def add_one_slowly(future):
        torch.cuda._sleep(SLOW)
        return future.value()[0] + 1

    join_our_backend()
    with torch.cuda.stream(torch.cuda.Stream()):
        time.sleep(0.1 * comm.rank)  # so that on rank 0, our thread runs the callback
        work = dist.all_reduce(torch.ones(1, device=comm.device), async_op=True)
        assert work.get_future().then(add_one_slowly).wait().item() == comm.size + 1


def case_a_send_leaves_although_its_gpu_was_still_working():
    join_our_backend()
    other, got = 1 - comm.rank, torch.zeros(4, device=comm.device)
    work = dist.irecv(got, other)
    torch.cuda._sleep(SLOW)
    dist.send(torch.ones(4, device=comm.device), other)
    assert work.wait() and got.tolist() == [1] * 4


def case_pytorchs_wrapper_on_our_backend():
    join_our_backend()
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(plain := mlp().to(comm.device)))
    one_step_of(plain, model, torch.optim.SGD(model.parameters(), lr=0.1))


if __name__ == "__main__":
    run_cases(globals(), on_both_paths())
