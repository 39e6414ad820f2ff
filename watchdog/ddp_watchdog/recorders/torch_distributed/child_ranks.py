"""Tells the watchdog of the end of a rank that `multiprocessing` started, as `mp.spawn` does.

Such a process calls no `sys.excepthook`, and if it was forked, no exit handler either.
"""

import functools
import os
import sys
from types import ModuleType
from typing import Any


def on_import(module: ModuleType) -> None:
    """Patch `multiprocessing.process`, so that each child reports its error and its end."""
    bootstrap = module.BaseProcess._bootstrap

    @functools.wraps(bootstrap)
    def run_and_report(process: Any, *args: Any, **kwargs: Any) -> Any:
        process.run = functools.partial(_run, process.run)
        try:
            return bootstrap(process, *args, **kwargs)
        finally:  # by now, the process has joined its own children and threads
            _report_end(None)

    module.BaseProcess._bootstrap = run_and_report


def _run(run: Any) -> None:
    try:
        run()
    except BaseException as error:
        _report_end(error)
        raise


def _report_end(error: BaseException | None) -> None:
    # Most such processes are loader workers, which have never loaded the watchdog.
    module = sys.modules.get("ddp_watchdog.rank.watchdog")
    if (watchdog := module and module.Watchdog.running) and watchdog.identity.pid == os.getpid():
        watchdog.end_child(error)
