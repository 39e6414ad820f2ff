"""Keeps a host that `ddp run` has given up from writing into the run, should it come back.

`ddp run` leaves a marker with the host's name in the run folder, and then removes the files that
were being written there. A writer looks for the marker after it has written its file aside, and
before it renames that into place. So wherever it was frozen, the rename is refused or fails.
"""

import errno
import os
import socket
from pathlib import Path

from ddp_watchdog.model.log import ignoring

FENCE = "DDP_FENCE"  # the path of a host's marker, without the host's name at its end


def marker_prefix(run_dir: Path, run: str) -> str:
    return str(run_dir / f".given-up-{run}-")


def is_fenced_off() -> bool:
    """Whether the job has gone on without this host."""
    if prefix := os.environ.get(FENCE):
        marker = Path(prefix + socket.gethostname())
        with ignoring(OSError):  # NFS remembers that a name was missing, but lists a folder afresh
            return marker.name in os.listdir(marker.parent)
    return False


def refuse_if_fenced_off() -> None:
    if is_fenced_off():
        raise OSError(errno.ESTALE, "ddp run has given this host up")
