"""Runs another program for its output."""

import subprocess
from collections.abc import Sequence


def output_of(command: Sequence[str], deadline_s: float = 60.0) -> str:
    """Return what the command prints, or "" if it cannot be run or misses the deadline."""
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=deadline_s, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.decode(errors="replace")
