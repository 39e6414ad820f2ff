"""One launch of a job, which `ddp run` looks at twice a second."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from ddp_launch.run.lost_hosts import LostHosts
from ddp_launch.stopping import is_listening
from ddp_watchdog.model.run_folder import LIVE
from ddp_watchdog.supervise.helpers import START_WITHIN_S
from ddp_watchdog.supervise.outcome import say, stored_report
from ddp_watchdog.system.processes import Process, terminate

_UNDER_WAY_AFTER_S = 8.0  # assumed, for a program that never reports that it has started
_LAUNCHER_GRACE_S = 0.5


class Attempt:
    """One launch of a job, as its run folder shows it."""

    def __init__(
        self,
        launcher: "subprocess.Popen[bytes]",
        *,
        run_dir: Path,
        prefix: str,
        may_wait_for_hosts: bool,
        when_under_way: Callable[[], None],
        lost_hosts: LostHosts,
    ) -> None:
        """`when_under_way` runs after the job's start, for work that would slow that down."""
        self._launcher = launcher
        self._lost_hosts = lost_hosts
        self._run_dir = run_dir
        self.prefix = prefix
        self._started = time.monotonic()
        self._may_wait_for_hosts = may_wait_for_hosts
        self._has_warned = False
        self._listened = False
        self.has_started = False  # a sentinel has shown itself in the run folder
        self._when_under_way: Callable[[], None] | None = when_under_way

    def look(self) -> None:
        """Check on the launch. The supervisor calls this while it waits."""
        if self._launcher.returncode is None and self._lost_hosts.give_up_any():
            terminate([Process.of(self._launcher.pid)], _LAUNCHER_GRACE_S)
            self._launcher.wait()
            return
        age_s = time.monotonic() - self._started
        if self._when_under_way and (self.listens() or age_s > _UNDER_WAY_AFTER_S):
            action = self._when_under_way
            self._when_under_way = None
            action()
        # Until a rank has started, no watchdog could tell of a launcher that hangs.
        if not self._may_wait_for_hosts or self.has_started:
            return
        self.has_started = any(self._run_dir.glob(f"{LIVE}/{self.prefix}*"))
        if not (self.has_started or self._has_warned) and age_s > START_WITHIN_S:
            self._has_warned = True
            say(
                f"ddp run: warning: after {START_WITHIN_S:g} s, no rank has shown itself in "
                f"{self._run_dir}, so nothing watches this job yet.\n"
                "The launcher may be waiting for a host: see that each answers it, and that no "
                "firewall is in the way. Or the program is slow to reach ddp.init()."
            )

    def listens(self) -> bool:
        """Whether its ranks have ever been ready to save on a signal."""
        self._listened = self._listened or is_listening(self._run_dir, self.prefix)
        return self._listened

    def has_failed(self) -> bool:
        return bool(stored_report(self._run_dir, self.prefix))
