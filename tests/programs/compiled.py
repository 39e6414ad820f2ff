import copy
import random
import warnings

import torch

import ddp
from twins import comm, mlp, train_both, wrap

random.seed(0)
torch.manual_seed(0)
plain = mlp(6, 8, 2)
wrapped = torch.compile(wrap(plain))
train_both(plain, wrapped)
plain = mlp(6, 8, 2)
train_both(plain, torch.compile(wrap(plain), backend="aot_eager", fullgraph=True))
plain = mlp(6, 8, 2)
inner = torch.compile(copy.deepcopy(plain), backend="aot_eager")
train_both(plain, ddp.DistributedDataParallel(inner))


@torch.compile(backend="aot_eager")
def with_collectives(values, layer):
    comm.barrier()
    total = comm.allreduce(values * 2) + comm.allgather(values).sum(0) + comm.broadcast(values + 1)
    return total, layer(values + comm.rank)


# The compiler warns when it tries to trace our code. The later calls take the compiled loops.
norm = ddp.SyncBatchNorm(3, eps=1e-12, affine=False)
with warnings.catch_warnings():
    warnings.filterwarnings("error", "Dynamo")
    for _ in range(20):
        total, normalised = with_collectives(torch.ones(2, 3), norm)
        assert total.eq(8).all() and normalised.eq(2 * comm.rank - 1).all()
print("checked")
