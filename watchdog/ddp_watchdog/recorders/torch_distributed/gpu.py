"""Follows a call of NCCL on the GPU, without making the host wait or holding a tensor."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from ddp_watchdog.model.log import ignoring

_CAPTURE_MODE_RELAXED = 2

Check = Callable[[], bool]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def mark(device: torch.device) -> Check:
    """Return a check for whether the current stream has finished the work queued so far."""
    # A barrier may name no GPU, and an event would then make a context on GPU 0.
    if device.index is None or not torch.cuda.is_initialized():
        return lambda: True
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(device))
    return event.query


def end_of(work: Any, device: torch.device) -> Check:
    """Return a check for whether a call of NCCL has finished.

    A blocking call has no `work`, and runs on the current stream.
    """
    done: Check = mark(device) if work is None else work.get_future_result().done
    return done


def prepare_thread(device: torch.device) -> None:
    """Make it safe for the current thread to query CUDA events.

    Its queries must neither create a context on GPU 0, nor break another thread's graph capture.
    """
    with ignoring(OSError, AttributeError, RuntimeError, ValueError):
        torch.cuda.set_device(device)
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
