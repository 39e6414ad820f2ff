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


def mark() -> Check:
    """Says whether the current stream has done all that it has been given so far."""
    if not torch.cuda.is_initialized():  # an event would make a context, perhaps on a wrong GPU
        return lambda: True
    event = torch.cuda.Event()
    event.record()
    return event.query


def end_of(work: Any) -> Check:
    """A blocking call has no work: it runs on the current stream."""
    done: Check = mark() if work is None else work.get_future_result().done
    return done


def allow_queries_during_capture() -> None:
    """A query from this thread would otherwise break a CUDA graph that another is capturing."""
    with ignoring(OSError, AttributeError):
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
