"""Lets Gloo's threads end when their group is freed.

Gloo's backend joins its threads when it is freed, and a thread needs the GIL to free a tensor that
Python has seen. Our kernels show Python every tensor, including the buckets of DDP's reducer. But
torch holds the GIL while it frees a group (before 2.8) or a reducer (before 2.14), so the two could
wait for each other for ever. The backend's own Python object releases the GIL when it is freed, so
we make that object the backend's last owner.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.recorders.torch_distributed.compiler import patch


def keep_backend_beyond(owner: Any, process_group: Any) -> None:
    """Hold the group's Gloo backend, if it has one, until just after `owner` has been freed."""
    with ignoring(Exception):  # a group that is written in Python may have no backends
        for backend in map(process_group._get_backend, process_group._device_types):
            if backend.name() == "gloo":
                weakref.finalize(owner, lambda _: None, backend).atexit = False


def watch_reducers() -> None:
    """Patch PyTorch's wrapper where it makes a reducer, as it also does for a copy of itself."""
    with ignoring(AttributeError):  # another release of torch may lack the method
        patch(DistributedDataParallel, "_ddp_init_helper", _watch_reducer)


def _watch_reducer(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def _ddp_init_helper(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for owner in (self.reducer, self.logger):  # the logger keeps the reducer alive
            keep_backend_beyond(owner, self.process_group)

    return _ddp_init_helper
