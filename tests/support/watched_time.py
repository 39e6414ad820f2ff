"""Ends the pauses of programs/pauses.py, by the time for which monitors have looked at the job."""

import contextlib
import time
from collections import defaultdict

import psutil

# After the timeout, a monitor needs two looks to measure activity, and then time to take stacks.
_PAST_THE_TIMEOUT_S = 3.5
_LONGEST_TICK_S = 1.0  # the monitor counts no longer gap between two looks either


class Pauses:
    """The pauses of the ranks that run in `folder`. Their journals are in one of `memories`."""

    def __init__(self, folder, hang_timeout, memories):
        self._folder, self._hang_timeout, self._memories = folder, hang_timeout, memories
        self._created_at = time.time()
        self._looked_at = {}  # for each pause, and each host's journal folder
        self._watched_s = defaultdict(float)  # likewise

    def end_those_watched_long_enough(self):
        for pause in self._folder.glob("pause-*"):
            looks, length_s = self._latest_looks(), float(self._hang_timeout) + _PAST_THE_TIMEOUT_S
            for host, at in looks.items():
                gap_s = at - self._looked_at.get((pause, host), at)
                self._watched_s[pause, host] += min(gap_s, _LONGEST_TICK_S)
                self._looked_at[pause, host] = at
            if looks and all(self._watched_s[pause, host] >= length_s for host in looks):
                for host in looks:  # the same rank may pause again
                    del self._looked_at[pause, host], self._watched_s[pause, host]
                pause.unlink(missing_ok=True)

    def _latest_looks(self):
        """A monitor touches each living rank's `followed` file at each look."""
        looks = defaultdict(float)
        for memory in self._memories:
            for path in _followed_files(memory):
                with contextlib.suppress(OSError, psutil.Error):
                    rank, looked_at = psutil.Process(int(path.stem)), path.stat().st_mtime
                    # A killed job leaves its files behind, and its pids may now be this job's.
                    is_current = looked_at > self._created_at
                    if is_current and self._folder.samefile(rank.cwd()):
                        looks[path.parent] = max(looked_at, looks.get(path.parent, 0))
        return looks


def _followed_files(memory):
    try:
        return list(memory.glob("ddp-*/*.followed"))
    except OSError:  # another test's job has just removed its folder
        return []
