"""What a rank does for its host when it leaves."""

import contextlib
import time

from ddp_watchdog.journal.folder import JournalFolder, RegisteredRank
from ddp_watchdog.journal.writer import has_finished
from ddp_watchdog.rank.delegating import delegate

_REPORT_DEADLINE_S = 15.0


def close_if_last(journals: JournalFolder, started: bool) -> bool:
    """Have the job checked and its folders removed, if this is the host's last rank to finish.

    That is not left to the sentinel, which a scheduler may kill together with that rank.
    Returns False if the job has failed after all, and the rank must wait for the report.
    """

    def is_done(rank: RegisteredRank) -> bool:
        closes_later = rank.closes_at_exit and bool(rank.process.state())
        return has_finished(journals.files(rank.process.pid), and_closed=closes_later)

    ranks = journals.ranks()
    if not (ranks and all(map(is_done, ranks))):
        return True
    return delegate("close", journals.path, "started" if started else "") != "failed"


def wait_for_report(journals: JournalFolder) -> None:
    """Wait until the monitor removes the folder, which it does once the report is out."""
    deadline = time.monotonic() + _REPORT_DEADLINE_S
    with contextlib.suppress(KeyboardInterrupt):
        while journals.path.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
