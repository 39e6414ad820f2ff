"""Waiting for a GPU, and getting its tensors to where MPI can read them."""

import ctypes
import functools
import weakref
from typing import Any

import torch
from mpi4py import MPI

from ddp.comm.core.waiting import wait_until
from ddp_watchdog.launch.settings import switch
from ddp_watchdog.rank.watchdog import Watchdog


@functools.cache
def mpi_reads_gpu_memory() -> bool:
    """Whether MPI is CUDA-aware. All ranks agree, as long as they load the same MPI."""
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query()) and not switch("DDP_NO_CUDA_MPI")


@functools.cache
def side_stream(device: torch.device) -> Any:
    """Return the stream on which all buckets of that GPU are averaged, one after another."""
    return torch.cuda.Stream(device)


def mark(device: torch.device) -> Any:
    """Record an event that follows all the work now queued on the current stream."""
    backend = torch.get_device_module(device)
    event = backend.Event()
    event.record(backend.current_stream(device))
    return event


def wait_for(event: Any) -> None:
    """Wait for a GPU's event, asleep and on record in the journal.

    CUDA's own wait would spin, and a rank that is stuck in it would look busy to the watchdog.
    """
    if not event.query():
        assert Watchdog.running
        with Watchdog.running.journal.waiting_for_gpu():
            wait_until(event.query)


def settle(tensor: torch.Tensor) -> None:
    """Wait for all the work on the current stream of the tensor's GPU, if it is on one."""
    if tensor.is_cuda:
        wait_for(mark(tensor.device))


def readable_by_mpi(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous tensor, copied to the host unless MPI can read it where it is."""
    if not tensor.is_cuda or mpi_reads_gpu_memory():
        return tensor.contiguous()
    settle(tensor)
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return on_host.copy_(tensor)


class Pin:
    """Keeps host memory locked while it lives, so that copies to and from it are asynchronous."""

    def __init__(self, memory: torch.Tensor) -> None:
        runtime: Any = torch.cuda.cudart()
        if not memory.nbytes:
            return
        error_code = int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
        if not error_code:
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(memory.data_ptr()))
