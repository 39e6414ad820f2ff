"""Rank 1 reads slowly, and rank 2 meets a NaN at step 4: `library_findings.py wrapper|backend`."""

import sys
import time
from pathlib import Path

import torch

import ddp


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 30_000

    def __getitem__(self, index):
        time.sleep(0.1 * (comm.rank == 1))
        return torch.randn(4)


comm = ddp.init()
if sys.argv[1] == "backend":
    ddp.torch_backend.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
else:
    model = ddp.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in ddp.DataLoader(Samples(), comm.size):
    time.sleep(0.03)
    model(batch.data / (0 if (comm.rank, batch.step) == (2, 4) else 1)).sum().backward()
    optimizer.step()
    if batch.step % 20 == 0 and comm.any(Path("go").exists()):
        break
