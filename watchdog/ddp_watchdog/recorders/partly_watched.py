"""Detects a host on which only some ranks have a journal, so that no hang can be judged."""

import os

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import WATCH
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank.delegating import delegate


def has_unwatched_neighbours(journals: JournalFolder) -> bool:
    """Whether a rank of this host lacks a journal. Call it once MPI has started.

    If one does, `ddp watch` reads the job from outside. Without that command, the user is warned.
    """
    watched = len([*journals.path.glob("*.identity")])
    started = detect_launch().local_size
    if not 0 < watched < started:
        return False
    with ignoring(OSError):
        journals.partly_watched_mark.touch(0o600, exist_ok=False)
        if WATCH not in os.environ:
            reason = f"only {watched} of the {started} ranks on {os.uname().nodename} are watched"
            delegate("only-warnings", journals.path, reason)
    return True
