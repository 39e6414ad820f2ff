"""The numbers by which a program refers to its calls under way."""

import itertools
from typing import Any

from ddp.horovod.negotiation import Negotiator, Request
from ddp_watchdog.model.errors import UsageError

_handles: dict[int, tuple[Negotiator, Request]] = {}
_numbers = itertools.count(1)


def handle_for(talks: Negotiator, request: Request) -> int:
    _handles[number := next(_numbers)] = talks, request
    return number


def _look_up(handle: int) -> tuple[Negotiator, Request]:
    if handle not in _handles:
        raise UsageError(f"Handle {handle!r} is unknown.\nSynchronize each handle only once.")
    return _handles[handle]


def synchronize(handle: int) -> Any:
    talks, request = _look_up(handle)
    del _handles[handle]
    return talks.wait(request)


def poll(handle: int) -> bool:
    talks, request = _look_up(handle)
    return talks.poll(request)
