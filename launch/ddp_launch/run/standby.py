"""The next attempt, launched ahead of time. Its ranks load their libraries, and then wait."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ddp_launch import standby
from ddp_watchdog.launch.commands import Command
from ddp_watchdog.launch.settings import RESTARTS, STANDBY_ROLE
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.supervise.helpers import Helpers
from ddp_watchdog.supervise.supervisor import Supervisor

_HARMLESS_OPTION = re.compile(r"-[uBObqs]+|-[WX].+")
_LEAVE_S = 2.0


def can_stand_by(program: Sequence[str]) -> bool:
    """Whether the program is Python with a file or a module. Only that can be made to wait."""
    python, *rest = program
    while rest and (_HARMLESS_OPTION.fullmatch(rest[0]) or rest[0] in ("-W", "-X")):
        rest = rest[2 if rest[0] in ("-W", "-X") else 1 :]
    runs_file = rest and not rest[0].startswith("-") and os.path.isfile(rest[0])
    is_python = re.fullmatch(r"python[\d.]*t?", Path(python).name)
    return bool(is_python and (runs_file or (rest[:1] == ["-m"] and rest[1:])))


def prelude(waits: bool) -> str:
    """Return the shell commands that put our `sitecustomize` on a rank's path.

    They run in each rank and not in the launcher, which may be a Python program too. A Python that
    ignores our `sitecustomize`, as in a container, would run the program beside the live job. So a
    standby tests for that first, and exits if it is so.
    """
    site = shlex.quote(str(Path(standby.__file__).with_name("site")))
    path = f'export PYTHONPATH={site}"${{PYTHONPATH:+:$PYTHONPATH}}"; '
    probe = f'{STANDBY_ROLE}=probe "$1" -c "raise SystemExit(1)" </dev/null || exit 0; '
    if waits:
        return f"{path}{probe}export {STANDBY_ROLE}=waiting; "
    return f"{path}export {STANDBY_ROLE}=live; "


class Standby:
    """A launcher whose ranks wait until their hosts' helpers release or dismiss them."""

    def __init__(self, supervisor: Supervisor, helpers: Helpers, command: Command) -> None:
        self._helpers = helpers
        self.command = command
        # With the job's input, it would take lines that are meant for the attempt that runs.
        self.process = supervisor.start(command, stdin=subprocess.PIPE)

    def release(self) -> None:
        self._decide(True)

    def dismiss(self) -> None:
        self._decide(False)
        with ignoring(subprocess.TimeoutExpired):
            self.process.wait(_LEAVE_S)
        self.process.terminate()

    def _decide(self, release: bool) -> None:
        for host in self._helpers.hosts:
            self._helpers.ask(host, "decide", self.command.variables[RESTARTS], release)
