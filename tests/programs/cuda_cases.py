"""The library on GPUs equals one process. Ranks may share one GPU."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import ddp
import ddp.horovod as hvd
from cases import run_cases
from ddp.comm.paths import choice
from twins import (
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
    wrapped.module[-2].weight.register_hook(lambda _: torch.cuda._sleep(200_000_000))
    train_both(plain, wrapped, batch, tolerance=TF32)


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
