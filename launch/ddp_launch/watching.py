"""Starts the watchdog for whichever entry point comes first."""

import contextlib
import os
import sys
from pathlib import Path

from ddp_launch.launcher import detect_launch
from ddp_launch.settings import Settings
from ddp_watchdog.report import shelve_report
from ddp_watchdog.watchdog import Watchdog, is_interactive


def start_watchdog(settings: Settings) -> Watchdog:
    # Someone who is thinking at a prompt has not hung.
    at_prompt = is_interactive() or "ipykernel" in sys.modules
    timeout_s = 0.0 if at_prompt else settings.hang_timeout_s
    if Watchdog.running:  # the library, used by a program under ddp.watch
        Watchdog.running.correct(hang_timeout_s=timeout_s)
        return Watchdog.running
    launch, run_dir = detect_launch(), settings.run_dir.absolute()
    return Watchdog(
        launch.job, launch.rank, launch.size, run_dir, timeout_s, settings.share_evidence
    )


def begin_attempt(run_dir: Path) -> None:
    """For rank 0. A folder that the user named is made now, so that `ddp status` can use it."""
    with contextlib.suppress(OSError):
        if os.environ.get("DDP_RUN_DIR"):
            run_dir.mkdir(parents=True, exist_ok=True)
        shelve_report(run_dir)
