"""How a job that can save and stop says so to `ddp run`."""

import os
from pathlib import Path

from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.launch.settings import RUN_ID
from ddp_watchdog.model.run_folder import LIVE
from ddp_watchdog.peers.relay import open_mailbox

_LISTENING = "listening"


def announce_listening(identity: Identity) -> None:
    """Tell `ddp run` that the ranks now handle SIGUSR1, which would otherwise kill them."""
    if RUN_ID in os.environ:
        open_mailbox(Path(identity.job_folder), identity.share_evidence).write(
            _LISTENING, "mark", None
        )


def is_listening(run_dir: Path, attempt_prefix: str) -> bool:
    return any(run_dir.glob(f"{LIVE}/{attempt_prefix}*/{_LISTENING}*"))
