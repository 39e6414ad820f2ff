"""Shows each call in torch's profiler, from its issue to its end, as Gloo and NCCL do."""

from collections.abc import Callable
from typing import Any

import torch


def begin_span(name: str) -> Callable[[], None]:
    """Begin a span, and return the function that ends it, which any thread may call."""
    if not torch._C._autograd._profiler_enabled():
        return _nothing
    ended: Any = torch.futures.Future()
    with torch.profiler.record_function(name) as span:
        span._call_end_callbacks_on_future(ended)
    return lambda: ended.set_result(None)


def _nothing() -> None:
    """Do nothing, since no profiler is running."""
