"""What this process's main thread is doing, for any thread to ask."""

import gc
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, cast


def main_frame() -> FrameType | None:
    return frame_of(threading.main_thread())


def frame_of(thread: threading.Thread) -> FrameType | None:
    return cast("FrameType | None", _of_thread(thread, sys._current_frames))


def handled_by_main() -> BaseException | None:
    state = _of_thread(threading.main_thread(), sys._current_exceptions)
    handled: BaseException | None = state[1] if isinstance(state, tuple) else state  # before 3.12
    return handled


def _of_thread(thread: threading.Thread, by_thread: Callable[[], dict[int, Any]]) -> Any:
    """Before Python 3.12, a garbage collection inside these calls can deadlock the process.

    The three steps run with no bytecode between them, so no other thread finds the collector off.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        found = by_thread()
    else:
        try:
            _, found, _ = map(operator.methodcaller("__call__"), (gc.disable, by_thread, gc.enable))
        except BaseException:
            gc.enable()
            raise
    try:
        return found.get(thread.ident or 0)
    finally:
        # It holds this very frame. That cycle would keep every thread's frames, and the program's
        # tensors in them, until the next garbage collection.
        found.clear()
