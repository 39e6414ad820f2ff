"""Tells the user that a job is watched only in part, and so will not be ended for a hang."""

import sys
from pathlib import Path

from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.relay import open_mailbox


def has_unwatched_neighbours(journals: JournalFolder, identity: Identity) -> bool:
    """Whether a rank of this host lacks a journal, which it also says. MPI must have started."""
    watched, started = len([*journals.path.glob("*.identity")]), detect_launch().local_size
    if 0 < watched < started:
        reason = (
            f"only {watched} of the {started} ranks on {identity.host} can be watched. Link the "
            "others to a shared MPI library, start Python without -I, -E or -S, and leave "
            "LD_PRELOAD and PYTHONPATH in place"
        )
        say_only_warnings(journals, identity, reason)
    return 0 < watched < started


def say_only_warnings(journals: JournalFolder, identity: Identity, reason: str) -> None:
    """Once for the job, whichever of its ranks call this."""
    with ignoring(OSError):
        (journals.path / "partly-watched").touch(0o600, exist_ok=False)
        mailbox = open_mailbox(Path(identity.job_folder), identity.share_evidence)
        if identity.route.hosts == 1 or mailbox.claim("claims", "partly-watched") is not False:
            text = f"ddp: warning: a hang of this job gets only a warning, because {reason}.\n"
            print(text, end="", file=sys.stderr, flush=True)
