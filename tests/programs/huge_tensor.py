"""One parameter whose size in bytes does not fit MPI's 31-bit counts."""

import torch
from torch import nn

import ddp

comm = ddp.init()
COUNT = 2**29 + 1000
model = nn.ParameterDict({"weight": nn.Parameter(torch.full([COUNT], float(comm.rank)))})
wrapped = ddp.DistributedDataParallel(model)
optimizer = ddp.ShardedOptimizer(wrapped, torch.optim.SGD, lr=1.0)
model.weight.backward(torch.tensor(comm.rank + 1.0).expand(COUNT))
assert model.weight.grad.min() == model.weight.grad.max() == 1.5
optimizer.step()
assert model.weight.detach().min() == model.weight.detach().max() == -1.5
print("checked")
