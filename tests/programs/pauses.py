"""Lets a healthy program look hung until its monitor has had every chance to end it."""

import os
import time
from pathlib import Path


def begin_pause():
    """Returns a function that says whether the pause still lasts.

    The test ends it by deleting this file, once the monitor has looked for longer than the timeout.
    """
    path = Path(f"pause-{os.getpid()}")
    path.touch()
    return path.exists


def idle_pause():
    lasts = begin_pause()
    while lasts():
        time.sleep(0.1)


def busy_pause():
    lasts = begin_pause()
    while lasts():
        sum(range(50_000))
