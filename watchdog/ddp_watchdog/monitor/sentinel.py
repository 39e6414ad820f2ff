"""The process that runs a host's monitor, so that it works while any rank is frozen."""

import os
import signal
import sys
from pathlib import Path

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.monitor.loop import run_monitor


def main() -> None:
    # Schedulers signal every process of a job. We leave when the ranks have left.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # Become nobody's child, or the rank that started us would count our work as its own.
    if os.fork():
        os._exit(0)
    run_monitor(JournalFolder(Path(sys.argv[1])))


if __name__ == "__main__":
    main()
