"""Has the watchdog's own Python do what a rank needs done, but cannot do with its own modules."""

import importlib
import subprocess

from ddp_watchdog.launch.own_python import own_python_command
from ddp_watchdog.model.log import ignoring

_TASKS = "ddp_watchdog.monitor.rank_tasks"
_DEADLINE_S = 120.0


def delegate(task: str, *arguments: object) -> str:
    """Run one of `monitor.rank_tasks`, and return its answer, or "" if it could not be run."""
    with ignoring(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            own_python_command(_TASKS, task, *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=_DEADLINE_S,
            start_new_session=True,
        )
        return done.stdout.strip()
    # No process could be started. This one will do if its environment has our dependencies.
    with ignoring(Exception):
        return str(importlib.import_module(_TASKS).run_task(task, *map(str, arguments)))
    return ""
