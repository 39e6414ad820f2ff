"""Lets a rank record its error before it ends itself in a way that runs no exit handler.

A program's own `sys.excepthook` often does that, to keep its other ranks from hanging.
"""

import functools
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank.error_notes import is_signal_handler

# It is told whether the rank claims success, and the error that has led there, if one has.
Listener = Callable[[bool, BaseException | None], None]
_listener: Listener | None = None


def watch_direct_exits(listener: Listener) -> None:
    """A forked process that becomes a rank replaces its parent's listener."""
    global _listener
    if not _listener:
        for name in ("_exit", "abort", "kill", "killpg"):
            # Unlike a function, this is still no method when a class holds it, and still pickles.
            wrapper = functools.partial(_tell_and_call, getattr(os, name))
            setattr(os, name, functools.update_wrapper(wrapper, getattr(os, name)))
    _listener = listener


def _tell_and_call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with ignoring(Exception):  # whatever is wrong with the arguments, the call itself is to say
        name, values = original.__name__, (*args, *kwargs.values())
        if _listener and name in ("_exit", "abort"):
            succeeds = values == (0,)
            _listener(succeeds, uncaught_error() if succeeds else error_behind_exit())
        elif _listener and _hits_this_process(name, values[0]):
            # The program may handle SIGTERM, and go on.
            if values[1] == signal.SIGTERM:
                _listener(False, uncaught_error())
            elif values[1] in (signal.SIGKILL, signal.SIGABRT):
                _listener(False, error_behind_exit())
    return original(*args, **kwargs)


def _hits_this_process(name: str, target: int) -> bool:
    return target in ((0, os.getpgrp()) if name == "killpg" else (0, os.getpid(), -os.getpgrp()))


def uncaught_error() -> BaseException | None:
    """The error that has ended the program. Test runners and prompts set `last_value` too."""
    if not (trace := getattr(sys, "last_traceback", None)):
        return None
    outermost = trace.tb_frame.f_globals.get("__name__"), trace.tb_frame.f_code.co_name
    is_the_programs = outermost in (("__main__", "<module>"), ("runpy", "_run_module_as_main"))
    return getattr(sys, "last_value", None) if is_the_programs else None


def error_behind_exit() -> BaseException | None:
    """That, or the one in whose except block this thread is, unless a signal has come between."""
    handled, frames = sys.exc_info()[1], traceback.walk_stack(sys._getframe())
    counts = isinstance(handled, Exception) and not any(is_signal_handler(f) for f, _ in frames)
    return uncaught_error() or (handled if counts else None)
