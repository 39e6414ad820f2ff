"""Makes a standby load its libraries in the time that the training leaves free."""

import os
import threading
import time
from pathlib import Path
from typing import Any

_SHARE_OF_TIME = 0.005  # that it takes in any case, so that it gets ready on a busy host too
_PAUSE_S = 0.2


def idle_s() -> float:
    """Return the time for which this process's cores have had nothing to do, added up."""
    names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = map(str.split, Path("/proc/stat").read_text().splitlines())
    return sum(int(row[4]) for row in rows if row[0] in names) / os.sysconf("SC_CLK_TCK")


class Pacer:
    """An import finder that finds nothing, and pauses while the process has used too much CPU."""

    def __init__(self, released: threading.Event, standbys: int) -> None:
        """The host's `standbys` share its idle time. Once `released`, there is no more pause."""
        self._released = released
        self._standbys = standbys
        self._allowed_s = time.process_time()
        self._at_start_s = self._earned_s() - self._allowed_s

    def _earned_s(self) -> float:
        return idle_s() / self._standbys + _SHARE_OF_TIME * time.monotonic()

    def find_spec(self, *_: Any) -> None:
        while time.process_time() > self._allowed_s and not self._released.wait(_PAUSE_S):
            self._allowed_s = self._earned_s() - self._at_start_s
