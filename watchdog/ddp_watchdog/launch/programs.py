"""Asks other programs."""

import subprocess
from collections.abc import Sequence


def output_of(command: Sequence[str], deadline_s: float = 60.0) -> str:
    """Empty if it cannot be run."""
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=deadline_s, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.decode(errors="replace")
