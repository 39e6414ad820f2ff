"""Notices a host that has vanished, ends the attempt that waits for it, and fences it off.

When a host loses its power or its links, no connection to it closes, and the launcher waits for
ever. So each helper is asked twice a second whether it is there.
"""

import socket
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from ddp_watchdog.diagnosis.blame import blame
from ddp_watchdog.launch.settings import switch
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import HostEvidence, JobEvidence
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.route import Route
from ddp_watchdog.model.run_folder import TESTIMONIES, TIMES
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.monitor.announcing import save_and_describe
from ddp_watchdog.peers.status import published
from ddp_watchdog.supervise.helpers import Helpers
from ddp_watchdog.supervise.outcome import say
from ddp_watchdog.system.fence import marker_prefix
from ddp_watchdog.system.files import remove_unfinished
from ddp_watchdog.system.records import decode

_TICK_S = 0.5
_ANSWER_S = 5.0
_LATELY_S = 15.0
_SHARE_WAITED = 0.25  # of the timeout, for which a rank must have waited


class Heartbeats:
    """Measures for how long each host's helper has not answered."""

    def __init__(self, helpers: Helpers, timeout_s: float) -> None:
        self._helpers = helpers
        self.timeout_s = timeout_s or float("inf")
        self._pings: dict[str, Future[Any]] = {}
        self._heard_at = defaultdict[str, float](time.monotonic)
        self.silent_s = defaultdict[str, float](float)
        # A silence alone does not end a running job. At other times it is enough to drop a helper.
        self.job_runs = False

    def start(self) -> None:
        threading.Thread(target=self._follow, name="ddp-heartbeats", daemon=True).start()

    def _follow(self) -> None:
        while True:
            self.tick()
            time.sleep(_TICK_S)

    def tick(self) -> None:
        """Silence is counted in ticks, so a time for which we were suspended does not count."""
        for host in self._helpers.hosts:
            if (ping := self._pings.get(host)) and not ping.done():
                self.silent_s[host] += _TICK_S
                if self.is_silent(host) and not self.job_runs:
                    self._helpers.drop([host])
            else:
                self.silent_s[host] = 0
                self._heard_at[host] = time.monotonic()
                self._pings[host] = self._helpers.ask(host, "ping")

    def is_silent(self, host: str) -> bool:
        return self.silent_s[host] >= self.timeout_s

    def has_just_lost_one_of(self, hosts: Collection[str]) -> bool:
        """Wait until each helper answers or is dropped, and say if one of these went lately."""
        since = time.monotonic() - _LATELY_S
        self._helpers.call_all("ping")
        gone = (host for host in hosts if host not in self._helpers.hosts)
        return any(self.is_silent(host) or self._heard_at[host] > since for host in gone)


class LostHosts:
    """Judges the hosts of one attempt."""

    def __init__(
        self, helpers: Helpers, heartbeats: Heartbeats, placed: Mapping[str, int], prefix: str
    ) -> None:
        """`placed` has each host's number of ranks, and `prefix` begins the attempt's id."""
        self._helpers = helpers
        self._heartbeats = heartbeats
        self._placed = placed
        self._prefix = prefix
        # For a silent host: the time stamp of its sentinel's record, and how far into the silence
        # that last changed.
        self._records: dict[str, tuple[float | None, float]] = {}

    def give_up_any(self) -> bool:
        """If a host is lost, report that, end the ranks of the others, and return True.

        A healthy job may have lost only the launcher's network. So the host's sentinel must be
        silent too, and the ranks of some other host must be waiting, if they keep journals.
        """
        if not (lost := [host for host in self._placed if self._shows_no_life(host)]):
            return False
        answers = self._ask_the_others(lost, "evidence", str(self._helpers.run_dir))
        hosts = (decode(text, HostEvidence) for texts in answers for text in texts)
        seen = [host for host in hosts if host.attempt.startswith(self._prefix)]
        waited_s = max((host.silent_s for host in seen), default=self._heartbeats.timeout_s)
        if not answers or waited_s < _SHARE_WAITED * self._heartbeats.timeout_s:
            return False  # with no answer at all, it is we who are cut off
        if not all(map(self._heartbeats.is_silent, lost)):  # it has answered meanwhile
            return False
        self._helpers.drop(lost)
        fence_off(self._helpers, lost)
        evidence = JobEvidence(seen or [self._outline()], [*map(self._outline, lost)])
        verdict = blame(Cause.UNREACHABLE, evidence.job.mute, evidence.job)
        conclusion = Conclusion(evidence.job, verdict, waited_s, evidence)
        say(save_and_describe(conclusion, self._helpers.run_dir, switch("DDP_SHARE_EVIDENCE")))
        self._ask_the_others(lost, "end_ranks", str(self._helpers.run_dir), self._prefix)
        return True

    def _shows_no_life(self, host: str) -> bool:
        if (silent_s := self._heartbeats.silent_s[host]) < 2 * _TICK_S:
            self._records.pop(host, None)
            return False
        name = self._helpers.hostname(host)
        stamps = (s.written for s in published(self._helpers.run_dir) if s.outline.host == name)
        stamp = max(stamps, default=None)
        before, changed_at_s = self._records.setdefault(host, (stamp, 0.0))
        if stamp != before:
            self._records[host] = stamp, silent_s
            return False
        return silent_s - changed_at_s >= self._heartbeats.timeout_s

    def _ask_the_others(self, lost: Collection[str], *request: str) -> list[Any]:
        """Return the answers that come in time. A host that is as good as lost is not asked."""
        silent_s = self._heartbeats.silent_s
        others = (h for h in self._helpers.hosts if h not in lost and silent_s[h] < _ANSWER_S)
        done, _ = wait([self._helpers.ask(host, *request) for host in others], _ANSWER_S)
        return [asked.result() for asked in done if not asked.exception()]

    def _outline(self, host: str = "") -> HostEvidence:
        """Return evidence that says no more than which ranks are on that host."""
        name = self._helpers.hostname(host) if host else socket.gethostname()
        places = [place for place, count in self._placed.items() for _ in range(count)]
        ranks = {n: RankSnapshot(n, host=name) for n, place in enumerate(places) if place == host}
        route = Route(hosts=len(self._placed))
        return HostEvidence(name, JobSnapshot(len(places), ranks), self._prefix, route=route)


def fence_off(helpers: Helpers, hosts: Sequence[str]) -> None:
    """See that those hosts write nothing more into the run folder."""
    run_dir = helpers.run_dir
    with ignoring(OSError):
        for host in hosts:
            run_dir.mkdir(parents=True, exist_ok=True)
            Path(marker_prefix(run_dir, helpers.name) + helpers.hostname(host)).touch()
            for folder in (run_dir, run_dir / TIMES, run_dir / TESTIMONIES):
                remove_unfinished(folder)
