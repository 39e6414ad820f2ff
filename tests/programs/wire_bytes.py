"""Prints the bytes that rank 0's host sends for each byte of gradient."""

import psutil
import torch

import ddp

comm = ddp.init()
model = ddp.DistributedDataParallel(torch.nn.Linear(2048, 2048))
before = psutil.net_io_counters(pernic=True)["eth1"].bytes_sent
for _ in range(3):
    model.zero_grad()
    model(torch.full((1, 2048), comm.rank + 1.0)).sum().backward()
    assert model.module.weight.grad.eq((comm.size + 1) / 2).all()
comm.barrier()
sent = psutil.net_io_counters(pernic=True)["eth1"].bytes_sent - before
if comm.rank == 0:
    print(sent / 3 / sum(parameter.nbytes for parameter in model.parameters()))
