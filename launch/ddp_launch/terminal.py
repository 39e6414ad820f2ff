"""Finds the terminal behind a rank's launcher."""

import os

from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.system.processes import Process


def terminal_width() -> int | None:
    """The width of the terminal on which this rank's output ends up, or None for a file or pipe.

    Open MPI gives every rank a pseudo-terminal, so it is the launcher's output that counts.
    """
    try:
        process = detect_launch().parent or Process.of(os.getpid())
        if process.name == "hydra_pmi_proxy":
            process = process.parent() or process
        path = os.readlink(f"/proc/{process.pid}/fd/1")
        if not path.startswith(("/dev/pts/", "/dev/tty")):
            return None
        descriptor = os.open(path, os.O_WRONLY | os.O_NOCTTY)
        try:
            return os.get_terminal_size(descriptor).columns or 80
        finally:
            os.close(descriptor)
    except OSError:
        return None
