"""What all groups of one job share."""

import sys

from ddp.comm.core.late_checks import LateChecks
from ddp.comm.core.steps import Steps
from ddp_watchdog.rank.watchdog import Watchdog


class JobContext:
    """Holds the rank's watchdog, and the settings that the ranks agreed on at start-up."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.may_share_memory = False
        self.spans_tcp = False  # there are several hosts, and they talk over TCP
        self.host_of: dict[int, int] = {}  # for each rank, the number of the host that it is on
        self.checks_replicas = True
        self.data_path = "mpi"  # or auto, nccl or gloo
        self.late_checks = LateChecks(self.warn)
        self.steps = Steps(watchdog.journal, watchdog.identity.rank)
        self._warnings: set[str] = set()

    def warn(self, message: str, speaker: int = 0) -> None:
        """Print a warning that every rank gives, only once and only on rank `speaker`."""
        if self.watchdog.identity.rank == speaker and message not in self._warnings:
            self._warnings.add(message)
            print(f"ddp: warning: {message}", file=sys.stderr, flush=True)
