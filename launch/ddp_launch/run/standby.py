"""The next attempt, launched ahead of time. Its ranks do their imports, and then wait."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ddp_launch.run.command import Command
from ddp_launch.run.helpers import Helpers
from ddp_launch.run.supervisor import Supervisor
from ddp_launch.settings import RESTARTS
from ddp_watchdog.model.log import ignoring

_HARMLESS_OPTION = re.compile(r"-[uBObqs]+|-[WX].+")
_LEAVE_S = 2.0


def as_standby(program: Sequence[str]) -> list[str] | None:
    """None unless it is Python running a file or a module: a wrapper script cannot be held back."""
    python, *rest = program
    if not re.fullmatch(r"python[\d.]*t?", Path(python).name):
        return None
    options: list[str] = []
    while rest and (_HARMLESS_OPTION.fullmatch(rest[0]) or rest[0] in ("-W", "-X")):
        count = 2 if rest[0] in ("-W", "-X") else 1
        options, rest = options + rest[:count], rest[count:]
    runs_file = rest and not rest[0].startswith("-") and os.path.isfile(rest[0])
    if not (runs_file or (rest[:1] == ["-m"] and rest[1:])):
        return None
    return [python, *options, "-m", "ddp.standby", *rest]


class Standby:
    """A launcher whose ranks wait for the word of their hosts' helpers."""

    def __init__(self, supervisor: Supervisor, helpers: Helpers, command: Command) -> None:
        self._helpers, self.command = helpers, command
        # With the job's input, it would take lines that are meant for the attempt that runs.
        self.process = supervisor.start(command, stdin=subprocess.DEVNULL)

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
