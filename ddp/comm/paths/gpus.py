"""Choosing a GPU, waiting for it, and knowing whether MPI can read its memory."""

import ctypes
import functools
import weakref
from typing import Any

import torch
from mpi4py import MPI

from ddp.comm.core.waiting import wait_until
from ddp_launch.settings import switch
from ddp_watchdog.rank.watchdog import Watchdog


@functools.cache
def mpi_reads_gpu_memory() -> bool:
    """The same on all ranks, as long as they load the same MPI."""
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query()) and not switch("DDP_NO_CUDA_MPI")


@functools.cache
def side_stream(device: torch.device) -> Any:
    """One for all buckets, which are averaged in turn."""
    return torch.cuda.Stream(device)


def mark(device: torch.device) -> Any:
    """An event that follows all the work now queued on the current stream."""
    backend = torch.get_device_module(device)
    event = backend.Event()
    event.record(backend.current_stream(device))
    return event


def wait_for(event: Any) -> None:
    """CUDA's own wait would spin, and a rank that is stuck in it would pass for a busy one."""
    if not event.query():
        assert Watchdog.running
        with Watchdog.running.journal.waiting_for_gpu():
            wait_until(event.query)


def settle(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        wait_for(mark(tensor.device))


def readable_by_mpi(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cuda or mpi_reads_gpu_memory():
        return tensor.contiguous()
    settle(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(
        tensor
    )


class Pin:
    """Keeps host memory locked while it lives, so that copies to and from it are asynchronous."""

    def __init__(self, memory: torch.Tensor) -> None:
        runtime: Any = torch.cuda.cudart()
        if memory.nbytes and not int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr()))
