"""The host's memory, and the time, after some steps. Arguments: OUTPUT MODEL CONTENDER STEPS..."""

import sys
import time

import psutil
import torch

from peers import groups
from peers.contenders import make_step

model, contender, *marks = sys.argv[2:]
comm, gloo = groups.start()
step = make_step(contender, model, gloo)
done = 0
seconds = 0.0
readings = []
for _ in range(3):
    step()
for mark in map(int, marks):
    comm.barrier()
    started = time.perf_counter()
    for _ in range(mark - done):
        step()
    done = mark
    seconds = seconds + time.perf_counter() - started
    comm.barrier()
    pss = comm.allreduce(torch.tensor(psutil.Process().memory_full_info().pss)).item()
    readings.append({"steps": mark, "seconds": seconds, "pss_bytes": pss})
groups.finish(readings=readings)
