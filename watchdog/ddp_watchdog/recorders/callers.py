"""Finds the line of the user's code that made a call."""

import functools
import re
from types import CodeType, FrameType

from ddp_watchdog.model.frames import is_users_file

_WRAPS_A_BARRIER = re.compile(
    r"_?((dist|ddp|mpi|safe|global)_)?(barrier|sync|synchroni[sz]e|wait_for_(all|everyone)\w*)"
)
_is_users_file = functools.lru_cache(maxsize=4096)(is_users_file)


def users_frame(frame: FrameType | None, op: str) -> FrameType | None:
    """Return the innermost frame of the user's code, searching outwards from `frame`.

    For a barrier, the user's own wrapper, such as `def sync()`, is skipped too. A barrier has no
    arguments, so only its line tells it from another, and the wrapper's line is always the same.
    """
    wrapper = None
    while frame:
        if _is_users_file(frame.f_code.co_filename):
            if wrapper or not _is_a_wrapper(frame.f_code, op):
                return frame
            wrapper = frame
        frame = frame.f_back
    return wrapper


def is_users_call(code: CodeType, op: str) -> bool:
    """Whether `users_frame` stops at a frame of this function, whatever called it."""
    return _is_users_file(code.co_filename) and not _is_a_wrapper(code, op)


def _is_a_wrapper(code: CodeType, op: str) -> bool:
    return op == "barrier" and bool(_WRAPS_A_BARRIER.fullmatch(code.co_name))
