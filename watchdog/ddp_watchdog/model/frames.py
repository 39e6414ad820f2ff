"""Picks the line of a stack that a person should look at."""

import functools
import importlib.util
import itertools
import linecache
import os
import runpy
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

from ddp_watchdog.model.evidence import Frame, Stack

_RUNPY = runpy.run_path.__code__.co_filename
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def telling_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code; failing that, of ours; then of any package."""
    return min(stack, key=_remoteness, default=None)


def as_stack(walked: Iterable[tuple[FrameType, int]]) -> Stack:
    return tuple(Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked)


def stack_of(error: BaseException) -> Stack:
    return as_stack(traceback.walk_tb(error.__traceback__))[::-1]


def without_interception(stack: Stack) -> Stack:
    """Without the frames that `ddp.watch` puts around a program and its calls."""
    return tuple(frame for frame in stack if not _intercepts(frame) and frame.file != _RUNPY)


def called_back_from_mpi(stack: Stack) -> bool:
    """Whether the program's own code runs inside a call, as a reduction or a __reduce__ does."""
    inner = itertools.takewhile(lambda frame: not _intercepts(frame), stack)
    wrapped = any(_intercepts(frame) and not frame.file.endswith("__main__.py") for frame in stack)
    return wrapped and any(_remoteness(frame) == 0 for frame in inner)


def _intercepts(frame: Frame) -> bool:
    return frame.file.startswith(tuple(f"{folder}watch/" for folder in _folders_of("ddp")))


def is_ours(frame: Frame) -> bool:
    return frame.file.startswith(_folders_of("ddp", "ddp_launch", "ddp_watchdog"))


@functools.cache
def _folders_of(*packages: str) -> tuple[str, ...]:
    """Finding a top-level package does not import it."""
    specs = filter(None, map(importlib.util.find_spec, packages))
    return tuple(f"{folder}/" for spec in specs for folder in spec.submodule_search_locations or ())


def place_text(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line} in {frame.function}"


def source_line(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip()


def _remoteness(frame: Frame) -> int:
    if is_ours(frame):
        return 1
    if {"site-packages", "dist-packages"} & set(frame.file.split("/")):
        return 2
    return 3 if frame.file.startswith((_STANDARD_LIBRARY, "<frozen")) else 0
