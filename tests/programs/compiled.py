import copy
import random

import torch

import ddp
from twins import mlp, train_both, wrap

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
print("checked")
