"""Your own training loop: mpirun -n 4 python examples/own_loop.py"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import ddp

comm = ddp.init()
torch.manual_seed(0)  # every rank must hold the same dataset
inputs = torch.randn(1001, 8)
dataset = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))

network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
model = ddp.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = ddp.DataLoader(dataset, batch_size=50)

for _ in range(10):
    squared_error = torch.zeros(())
    for batch in loader:
        x, y = batch.data
        optimizer.zero_grad()
        if batch.size:
            loss = nn.functional.mse_loss(model(x), y)
            (loss * batch.weight).backward()
            squared_error += loss.detach() * batch.size
        else:  # the last batch has one sample, so only rank 0 gets any
            model.sync_gradients()
        optimizer.step()
    comm.allreduce(squared_error, label="loss")
    if comm.rank == 0:
        print(f"epoch {batch.epoch}  loss {squared_error / len(dataset):.4f}")
