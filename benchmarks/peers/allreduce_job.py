"""Times allreduces of ordinary tensors. Arguments: OUTPUT ROUNDS BYTES..."""

import ctypes
import functools
import sys

import torch
import torch.distributed as dist
from mpi4py import MPI

from ddp.bench.timing import interleave
from peers import groups

comm, gloo = groups.start()

times = {}
for size in map(int, sys.argv[3:]):
    tensor = torch.zeros(size // 4)
    other = torch.zeros(size // 4)
    message = [MPI.buffer(tensor.numpy()), MPI.FLOAT]
    contenders = {
        "mpi-ddp": functools.partial(comm.allreduce, tensor),
        "raw MPI": functools.partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, message),
        "Gloo": functools.partial(dist.all_reduce, tensor, group=gloo),
        "memcpy": functools.partial(ctypes.memmove, other.data_ptr(), tensor.data_ptr(), size),
    }
    times[size] = interleave(comm, contenders, int(sys.argv[2]), turn_s=0.02)
groups.finish(times=times)
