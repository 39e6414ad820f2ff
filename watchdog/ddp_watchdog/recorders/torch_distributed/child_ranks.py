"""Tells the watchdog of the end of a rank that `multiprocessing` started, as `mp.spawn` does.

Such a process calls no `sys.excepthook`, and if it was forked, no exit handler either.
"""

import functools
import os
import sys
from types import ModuleType
from typing import Any


def on_import(module: ModuleType) -> None:
    bootstrap = module.BaseProcess._bootstrap

    @functools.wraps(bootstrap)
    def run_and_tell(process: Any, *args: Any, **kwargs: Any) -> Any:
        process.run = functools.partial(_run, process.run)
        try:
            return bootstrap(process, *args, **kwargs)
        finally:  # it has now waited for its own children and threads
            _tell(None)

    module.BaseProcess._bootstrap = run_and_tell


def _run(run: Any) -> None:
    try:
        run()
    except BaseException as error:
        _tell(error)
        raise


def _tell(error: BaseException | None) -> None:
    # Most such processes are loader workers, which have never loaded the watchdog.
    module = sys.modules.get("ddp_watchdog.rank.watchdog")
    if (watchdog := module and module.Watchdog.running) and watchdog.identity.pid == os.getpid():
        watchdog.end_child(error)
