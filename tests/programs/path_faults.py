"""Faults of a job whose data goes through NCCL or Gloo."""

import os
import signal
import sys
import threading

import torch

import ddp

comm = ddp.init()

from ddp.comm.paths import choice, library_setup  # noqa: E402


def reduce():
    return comm.allreduce(torch.ones(100_000, device=comm.device), label="payload")


def stuck_library():
    """Both ranks pass the argument check, and then each waits in the library for the other."""
    reduce()
    library = choice.paths_of(comm._group).library

    def receive(tensors, _):
        options = torch.distributed.BroadcastOptions()
        options.rootRank = 1 - comm.rank
        return library.backend.broadcast(tensors, options)

    library._run = lambda _, *arguments: type(library)._run(library, receive, *arguments)
    reduce().sum().item()


def stuck_kernel():
    reduce()
    torch.cuda._sleep(10**12 * comm.rank)
    reduce().sum().item()


def killed():
    reduce()
    if comm.rank == 1:
        choice.paths_of(comm._group).library._run = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    reduce()


def never_starts():
    library_setup.DEADLINE_S = 1
    if comm.rank == 1:
        library_setup._backend = lambda *_: threading.Event().wait()
    reduce()


globals()[sys.argv[1]]()
