"""PyTorch's own kinds of parallelism, on four ranks of our backend, equal one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, parallel
from torch.nn.parallel import DistributedDataParallel

import ddp
from cases import run_cases

ddp.torch_backend.init_process_group()
RANK = dist.get_rank()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 1200), nn.Tanh(), nn.Linear(1200, 7)).double()


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01, eps=0.1)


def train(plain, model, optimizer=None, share=lambda x: x.chunk(4)[RANK]):
    optimizers = adam(plain.parameters()), optimizer or adam(model.parameters())
    for _ in range(3):
        x = torch.randn(8, 7, dtype=torch.float64)
        plain(x).square().mean().backward()
        model(share(x)).square().mean().backward()
        for each in optimizers:
            each.step()
            each.zero_grad()
    for expected, actual in zip(plain.parameters(), model.parameters(), strict=True):
        whole = actual.full_tensor() if isinstance(actual, DTensor) else actual
        # Float64 rounds by 1e-16, and a pass through float32 would leave 6e-8.
        torch.testing.assert_close(whole, expected, rtol=0, atol=1e-10)


def case_distributed_data_parallel():
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        train(network(), DistributedDataParallel(network(), bucket_cap_mb=0.01, **options))
    hooked = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    hooked.register_comm_hook(None, allreduce_hook)
    train(network(), hooked)


def case_its_sparse_gradients_and_its_join():
    model = DistributedDataParallel(nn.Embedding(4, 1, sparse=True))
    model(torch.tensor([RANK])).sum().backward()
    assert model.module.weight.grad.to_dense().eq(0.25).all()
    model = DistributedDataParallel(nn.Linear(1, 1))
    with Join([model]):
        for _ in range(RANK + 1):
            model.zero_grad()
            model(torch.ones(1)).backward()
    assert RANK < 3 or model.module.bias.grad == 0.25


def case_its_join_can_divide_by_the_ranks_that_have_data():
    model = DistributedDataParallel(nn.Linear(1, 1))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(RANK + 1):
            model.zero_grad()
            model(torch.ones(1)).backward()
            assert model.module.bias.grad.item() == pytest.approx(1)


def case_the_compiler_around_it():
    model = DistributedDataParallel(network())
    train(network(), torch.compile(model, backend="aot_eager"))

    @torch.compile(backend="aot_eager")
    def whole_step(x):
        model(x).sum().backward()
        dist.all_reduce(total := x.sum(), async_op=True).wait()
        return total

    model.zero_grad()
    assert whole_step(torch.ones(RANK + 1, 7).double()) == 70
    assert model.module[2].bias.grad.eq(2.5).all()


def case_a_save_goes_on_in_the_background_while_the_ranks_train():
    saved = fully_shard(network())
    saving = dcp.async_save(saved.state_dict(), checkpoint_id="saved")
    train(network(), saved)
    saving.result()
    dcp.load(saved.state_dict(), checkpoint_id="saved")
    train(network(), saved)


def case_a_sharded_model_loads_from_rank_zero():
    model = fully_shard(nn.Linear(8, 8, bias=False))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if RANK else {"weight": torch.eye(8)}, options=options)
    assert model.weight.full_tensor().equal(torch.eye(8))


def case_a_mismatch_inside_its_backward_keeps_its_class():
    model = DistributedDataParallel(nn.Linear(1, 1))
    with pytest.raises(ddp.MismatchError, match="rank 2 called barrier"):
        dist.barrier() if RANK == 2 else model(torch.ones(1)).backward()


def case_zero_redundancy_optimizer():
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01, eps=0.1)
    train(network(), model, optimizer)
    optimizer.consolidate_state_dict()
    assert RANK or len(optimizer.state_dict()["state"]) == 4


def case_fully_sharded():
    for shape, names in (((4,), None), ((2, 2), ("replicas", "shards"))):
        mesh, model = init_device_mesh("cpu", shape, mesh_dim_names=names), network()
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
        train(network(), model)


def split_by_tensor(mesh):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(network(), mesh, plan)


def case_tensor_parallel():
    train(network(), split_by_tensor(init_device_mesh("cpu", (4,))), share=lambda x: x)


def case_tensor_parallel_and_fully_sharded_on_one_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = fully_shard(split_by_tensor(mesh["tensor"]), mesh=mesh["data"])
    train(network(), model, share=lambda x: x.chunk(2)[RANK // 2])


def case_pipeline_schedules():
    for kind in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        torch.manual_seed(0)
        plain, x = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))), torch.randn(16, 5)
        mine = copy.deepcopy(plain[RANK])
        stage = pipelining.PipelineStage(mine, RANK, 4, torch.device("cpu"))
        kind(stage, 8, nn.functional.mse_loss).step(*[x] * (RANK == 0), target=x)
        nn.functional.mse_loss(plain(x), x).backward()
        torch.testing.assert_close(mine.weight.grad, plain[RANK].weight.grad)


if __name__ == "__main__":
    run_cases(globals())
    dist.destroy_process_group()
