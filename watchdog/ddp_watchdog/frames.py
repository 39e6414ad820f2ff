"""Picks the line of a stack that a person should look at."""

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
