"""Picks the line of a stack that a person should look at."""

import itertools
import linecache
import os
import sysconfig
from pathlib import Path

from ddp_watchdog.evidence import Frame, Stack

_OUR_PACKAGES = {"ddp", "ddp_launch", "ddp_watchdog"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def telling_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code; failing that, of ours; then of any package."""
    return min(stack, key=_remoteness, default=None)


def without_interception(stack: Stack) -> Stack:
    """Without the frames that `ddp.watch` puts around a program and its calls."""
    return tuple(frame for frame in stack if not _intercepts(frame) and "runpy" not in frame.file)


def called_back_from_mpi(stack: Stack) -> bool:
    """Whether the program's own code runs inside a call, as a reduction or a __reduce__ does."""
    inner = itertools.takewhile(lambda frame: not _intercepts(frame), stack)
    wrapped = any(_intercepts(frame) and not frame.file.endswith("__main__.py") for frame in stack)
    return wrapped and any(_remoteness(frame) == 0 for frame in inner)


def _intercepts(frame: Frame) -> bool:
    return os.path.dirname(frame.file).endswith("ddp/watch")


def place_text(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line} in {frame.function}"


def source_line(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()


def _remoteness(frame: Frame) -> int:
    path = Path(frame.file)
    if any(up.name in _OUR_PACKAGES and (up / "py.typed").exists() for up in path.parents[:2]):
        return 1
    if {"site-packages", "dist-packages"} & set(path.parts):
        return 2
    return 3 if frame.file.startswith((_STANDARD_LIBRARY, "<frozen")) else 0
