"""The handles that asynchronous calls return, and waiting for their results."""

import itertools
from typing import Any

from ddp.horovod.negotiation import Negotiator, Request
from ddp_watchdog.model.errors import UsageError

_handles: dict[int, tuple[Negotiator, Request]] = {}
_numbers = itertools.count(1)


def handle_for(negotiator: Negotiator, request: Request) -> int:
    number = next(_numbers)
    _handles[number] = negotiator, request
    return number


def _look_up(handle: int) -> tuple[Negotiator, Request]:
    if handle not in _handles:
        raise UsageError(f"Handle {handle!r} is unknown.\nSynchronize each handle only once.")
    return _handles[handle]


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call, and return its result. The handle is then used up."""
    negotiator, request = _look_up(handle)
    del _handles[handle]
    return negotiator.wait(request)


def poll(handle: int) -> bool:
    """Whether an asynchronous call has finished, so that `synchronize` will not wait."""
    negotiator, request = _look_up(handle)
    return negotiator.poll(request)
