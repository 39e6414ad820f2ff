"""Judges a job by what its hosts' observers have seen, and has it ended if it hangs."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ddp_watchdog.diagnosis.from_stacks import judge_for_ending
from ddp_watchdog.diagnosis.silence import WARN_AFTER_S
from ddp_watchdog.launch.settings import DEFAULT_HANG_TIMEOUT_S, Settings
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.host_view import HostView
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.monitor.announcing import save_and_describe
from ddp_watchdog.monitor.hang_policy import warning_with_limit
from ddp_watchdog.peers.mailbox import Mailbox
from ddp_watchdog.report.explain.causes import warning
from ddp_watchdog.report.storage import shelve_report
from ddp_watchdog.supervise.fallback.observer import ENDINGS, OBSERVATIONS, Observation, Observer
from ddp_watchdog.supervise.fallback.reasons import UNKNOWN_REASON

_SILENT_HOST_S = 150.0  # an observer's longest pause, and twice what a file system may lag


class FallbackPolicy:
    """Call `look` twice a second while the command runs, and `close` afterwards."""

    def __init__(
        self,
        settings: Settings,
        *,
        observer: Observer,
        mailbox: Mailbox,
        has_helpers: bool,
        say: Callable[[str], None],
        say_no_journal: Callable[[str, str], None],
    ) -> None:
        """`say_no_journal` takes a host and a reason, and speaks only the first time."""
        self._settings = settings
        self._observer = observer
        self._mailbox = mailbox
        self._has_helpers = has_helpers
        self._say = say
        self._say_no_journal = say_no_journal
        self._uses_mailbox = has_helpers
        self._read_at_s = 0.0
        # For each observer on another host: its latest record, and when we saw that change.
        self._remote: dict[str, tuple[Observation, float]] = {}
        self._overdue: dict[str, int] = {}  # each observer's round, when its job became overdue
        self._seen_whole: set[object] = set()  # the jobs of which every rank has been seen
        self._ended: set[str] = set()
        self._warned_of: set[object] = set()

    def look(self, now_s: float) -> None:
        local = [*self._observer.latest.values()]
        self._uses_mailbox |= not all(seen.is_whole for seen in local)
        if self._uses_mailbox and now_s >= self._read_at_s:
            timeout_s = self._settings.hang_timeout_s or DEFAULT_HANG_TIMEOUT_S
            self._read_at_s = now_s + min(timeout_s / 30, WARN_AFTER_S)
            self._read_mailbox(now_s)
        remote = [seen for seen, at_s in self._remote.values() if now_s - at_s < _SILENT_HOST_S]
        for observations in _by_job([*local, *remote]):
            if self._ended.isdisjoint(seen.name for seen in observations):
                self._judge(observations)

    def close(self) -> None:
        """Remove the mailbox, unless another `ddp watch` may still need it."""
        self._observer.stop()
        for name in [*self._observer.latest] if self._uses_mailbox else ():
            self._mailbox.delete(OBSERVATIONS, name)
        if self._uses_mailbox and (self._has_helpers or not self._mailbox.names(OBSERVATIONS)):
            self._mailbox.remove()

    def _read_mailbox(self, now_s: float) -> None:
        earlier, self._remote = self._remote, {}
        for name in set(self._mailbox.names(OBSERVATIONS)) - self._observer.latest.keys():
            if seen := self._mailbox.read(OBSERVATIONS, name, Observation):
                # A record counts only once it has changed, since a killed job may have left it.
                before, at_s = earlier.get(name, (seen, -math.inf))
                self._remote[name] = seen, (at_s if seen.round == before.round else now_s)

    def _judge(self, observations: list[Observation]) -> None:
        views = [view for seen in observations for view in seen.views]
        reason = next(filter(None, (seen.why_no_journal for seen in observations)), UNKNOWN_REASON)
        self._tell_of_the_fallback(views, reason)
        job = observations[0].job_key
        if sum(len(seen.ranks) for seen in observations) == observations[0].job_size:
            self._seen_whole.add(job)
        judged = judge_for_ending(views, self._timeout_s(views), job in self._seen_whole)
        conclusion, limit_s = judged or (None, math.inf)
        if not conclusion or conclusion.waited_s < limit_s:
            for seen in observations:
                self._overdue.pop(seen.name, None)
            if conclusion and conclusion.waited_s >= WARN_AFTER_S:
                self._warn(conclusion, limit_s)
        elif self._is_confirmed(observations) and conclusion.stacks_only:
            self._say_no_journal(views[0].evidence.host, reason)
            stacks_only = replace(conclusion.stacks_only, why_no_journal=reason)
            self._end(replace(conclusion, stacks_only=stacks_only), observations)

    def _timeout_s(self, views: list[HostView]) -> float:
        """Return the hang timeout, or the one for the start if the ranks have yet to meet."""
        timeouts = _as_ranks_have_it(views, "DDP_HANG_TIMEOUT", self._settings.hang_timeout_s)
        if not all(timeouts):
            return 0.0
        if not any(view.has_joined for view in views):
            timeouts += _as_ranks_have_it(
                views, "DDP_START_TIMEOUT", self._settings.start_timeout_s
            )
        return max(timeouts)

    def _is_confirmed(self, observations: list[Observation]) -> bool:
        """Whether each other host has written again since the job became overdue.

        Its earlier record may be old, and we compare no two hosts' clocks.
        """
        remote = [seen for seen in observations if seen.name not in self._observer.latest]
        first_rounds = [self._overdue.setdefault(seen.name, seen.round) for seen in remote]
        return all(seen.round > first for seen, first in zip(remote, first_rounds, strict=True))

    def _tell_of_the_fallback(self, views: list[HostView], reason: str) -> None:
        """A rank that has not joined yet may still get a journal from the compiled recorder."""
        for view in (view for view in views if view.has_joined):
            self._say_no_journal(view.evidence.host, reason)
            if view.unread and view.cure:
                why = view.unread[min(view.unread)]
                text = f"the stacks of those ranks cannot be read either ({why})."
                self._warn_once("unread", f"{text} A hang is ended only if they are all idle.")

    def _warn(self, conclusion: Conclusion, limit_s: float) -> None:
        verdict = conclusion.verdict
        if verdict.culprits and (verdict.waiting or conclusion.waited_s >= limit_s / 2):
            subject = verdict.cause, verdict.culprits, conclusion.line
            if subject not in self._warned_of:
                self._warn_once(subject, warning_with_limit(lambda: warning(conclusion), limit_s))

    def _warn_once(self, subject: object, text: str) -> None:
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            self._say(f"ddp: warning: {text}")

    def _end(self, conclusion: Conclusion, observations: list[Observation]) -> None:
        names = sorted(seen.name for seen in observations)
        self._ended.update(names)
        culprits = conclusion.verdict.culprits
        # With one `ddp watch` on each host, all come to this verdict, and the first reports it.
        if len(names) > 1 and self._mailbox.claim("claims", names[0]) is False:
            return
        run_dir = self._settings.run_dir.absolute()
        with ignoring(Exception):  # a fault in the report must not leave the job hanging
            with ignoring(OSError):
                shelve_report(run_dir)
            self._say(save_and_describe(conclusion, run_dir, self._settings.share_evidence))
        local = [name for name in names if name in self._observer.latest]
        for name in set(names) - set(local):
            self._mailbox.write(ENDINGS, name, culprits)
        for name in local:
            self._observer.end(name, culprits)


def _as_ranks_have_it(views: list[HostView], variable: str, ours: float) -> list[float]:
    """List each host's value of a timeout, which the job's own script may have changed."""
    values = (view.evidence.facts.variables.get(variable, ours) for view in views)
    return [probe(partial(float, value), ours) for value in values]


def _by_job(observations: list[Observation]) -> list[list[Observation]]:
    """Group the hosts' observations by job. Where two have the same rank, the first counts."""
    jobs: dict[object, list[Observation]] = defaultdict(list)
    for seen in observations:
        job = jobs[seen.name if seen.is_whole else seen.job_key]
        if seen.ranks and all(seen.ranks.isdisjoint(other.ranks) for other in job):
            job.append(seen)
    return [job for job in jobs.values() if job]
