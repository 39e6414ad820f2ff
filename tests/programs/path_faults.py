"""Faults of a job whose data goes through NCCL or Gloo."""

import os
import signal
import sys
import threading
import types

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


def with_stand_in_streams(stuck_at):
    """As on NCCL: calls return at once, and only rank 0 then waits for a result.

    Events are done unless they come after the stream has got stuck: before a call, or in it.
    """
    reduce()
    library, state = choice.paths_of(comm._group).library, types.SimpleNamespace(marks=0)

    def mark(_):
        done, state.marks = state.marks < stuck_at, state.marks + 1
        return lambda: done

    choice.gpu.mark = mark
    choice.follow_on_the_gpu(comm._group, library)
    reduce()
    while comm.rank == 0:
        pass  # CUDA spins too
    comm.barrier()


def stand_in_stuck_library():
    with_stand_in_streams(1)


def stand_in_stuck_kernel():
    with_stand_in_streams(0 if comm.rank == 1 else 1)


globals()[sys.argv[1]]()
