"""A script for torchrun in nanoGPT's style, which trains alone unless it finds RANK."""

import os
import sys

import torch
import torch.distributed.nn  # if it came after the default group, it would keep that alive
from torch import nn
from torch.distributed import destroy_process_group, init_process_group
from torch.nn.parallel import DistributedDataParallel

accumulation, distributed = 4, int(os.environ.get("RANK", -1)) != -1
rank = 0
if distributed:
    init_process_group(backend="gloo")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    assert int(os.environ["LOCAL_RANK"]) == rank
    accumulation //= ranks
torch.manual_seed(1337 + rank)

model = plain = nn.Sequential(nn.Embedding(16, 32), nn.LayerNorm(32), nn.Linear(32, 16, bias=False))
plain[2].weight = plain[0].weight
optimizer = torch.optim.AdamW(plain.parameters(), 0.01)
if distributed:
    model = DistributedDataParallel(plain)

for _ in range(10):
    for part in range(accumulation):
        if distributed:
            model.require_backward_grad_sync = part == accumulation - 1
        text = torch.randint(16, (4, 9))
        loss = nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])
        (loss / accumulation).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)

if rank == 0:
    torch.save(plain.state_dict(), sys.argv[1])
if distributed:
    del model  # so that the group's threads end now, and cannot abort Python's shutdown
    destroy_process_group()
