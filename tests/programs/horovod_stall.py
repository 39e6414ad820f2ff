"""Rank 2 stalls. Rank 1 waits for it in one process set, and rank 0 for rank 1 in another."""

import threading

import torch

import ddp.horovod as hvd


def stall():
    threading.Event().wait()


hvd.init(process_sets=(sets := [hvd.ProcessSet([1, 2]), hvd.ProcessSet([0, 1])]))
for step in range(3):
    if (hvd.rank(), step) == (2, 2):
        stall()
    for each in sets:
        if each.included():
            hvd.allreduce(torch.ones(1), name="loss", process_set=each)
