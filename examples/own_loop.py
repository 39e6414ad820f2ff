"""A one-process loop, converted by an import and the three marked lines.

mpirun -n 4 python examples/own_loop.py
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import ddp


def error(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), y)


torch.manual_seed(0)  # every rank must hold the same dataset
inputs = torch.randn(1001, 8)
dataset = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))

model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
model = ddp.DistributedDataParallel(model)  # 1: new
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = ddp.DataLoader(dataset, batch_size=50, shuffle=True)  # 2: was torch's DataLoader

for _ in range(10):
    for batch in loader:
        optimizer.zero_grad()
        loss = batch.weight * error(model, *batch.data)  # 3: was error(model, *batch)
        loss.backward()
        optimizer.step()

print(f"loss {error(model, *dataset.tensors):.4f}\n", end="")  # the same on every rank
