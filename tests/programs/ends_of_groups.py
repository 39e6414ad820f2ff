"""Two ranks free Gloo's group in each way, while one of its threads has yet to free a tensor."""

import copy
import gc
import os
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # if it came after the default group, it would keep that alive
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])


def wrapper():
    return DistributedDataParallel(torch.nn.Linear(2, 2))


LAST_OWNERS = {
    "group": lambda: None,
    "wrapper": wrapper,
    "copy": lambda: copy.deepcopy(wrapper()),
    "logger": lambda: wrapper().logger,
}


for name, make in LAST_OWNERS.items():
    dist.init_process_group("gloo", Path(name).absolute().as_uri(), rank=RANK, world_size=2)
    owner = make()
    gc.collect()
    dist.barrier()
    backend = weakref.ref(dist.group.WORLD._get_backend(torch.device("cpu")))
    time.sleep(0.3 * RANK)  # so rank 0's call ends while rank 0 is freeing the group
    dist.all_reduce(torch.ones(3), async_op=True)
    dist.destroy_process_group()
    del owner
    gc.collect()
    assert backend() is None, f"With the {name} as its last owner, the backend was not freed."
    os.write(1, f"freed by the {name}\n".encode())
