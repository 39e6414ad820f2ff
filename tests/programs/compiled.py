import random

import torch

from twins import mlp, train_both, wrap

random.seed(0)
torch.manual_seed(0)
plain = mlp(6, 8, 2)
wrapped = torch.compile(wrap(plain))
train_both(plain, wrapped)
print("checked")
