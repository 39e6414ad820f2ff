"""Decides, from what the hosts say, when a job gets a warning and when it is over."""

import math
import time
from collections.abc import Callable

from ddp_watchdog.diagnosis import limits
from ddp_watchdog.diagnosis.causes import SAME_MOMENT_S, explain_silence, find_proved_fault
from ddp_watchdog.diagnosis.silence import timeout_in_force
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.findings import Findings, corrected_by_stacks
from ddp_watchdog.model.host_evidence import Hearing, Request
from ddp_watchdog.model.verdict import Cause, Verdict
from ddp_watchdog.report.explanation import warning
from ddp_watchdog.report.network_explanation import START_UP_CHECK

GRACE_S = 2.0  # for the other ranks to reach the call in which they will wait
_UNSETTLED_GRACE_S = 10.0
_POLL_GAP_S = 1.5  # while proving an exit: a rank that tests this often is still testing

Hear = Callable[[Request], Hearing | None]


def provable(hearing: Hearing) -> JobSnapshot:
    # A test for a message can be given up, so only one for a collective proves anything.
    return hearing.with_polls_as_waits(_POLL_GAP_S, collectives_only=True)


class Proof:
    """The fault that one host's journals prove, followed from look to look."""

    def __init__(self) -> None:
        self.verdict: Verdict | None = None
        self._since = 0.0

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._since

    def update(self, job: JobSnapshot) -> None:
        verdict, earlier = find_proved_fault(job), self.verdict
        # A mismatch that MPI lets pass scrolls out of the journals. Keep the fullest sighting.
        if earlier and earlier.versions and earlier.call:
            same = verdict and verdict.call and verdict.call.seq == earlier.call.seq
            fuller = verdict and same and len(verdict.versions) >= len(earlier.versions)
            verdict = verdict if fuller else earlier
        # A message may be in flight, so an exit must hold up one and the same call throughout.
        if not earlier or (
            verdict and verdict.cause is Cause.EXITED and earlier.call != verdict.call
        ):
            self._since = time.monotonic()
        self.verdict = verdict


def is_ripe(job: JobSnapshot, verdict: Verdict, age_s: float) -> bool:
    """Whether a proved fault has stood for long enough to be reported."""
    living = [rank for rank in job.ranks.values() if rank.alive]
    at_rest = all(rank.waits or rank.finalising for rank in living)
    if verdict.cause is Cause.CANCELLED:
        # Ranks that handle the signal may be saving their work.
        return not living or (at_rest and age_s >= GRACE_S)
    if verdict.cause is Cause.EXITED:
        return age_s >= GRACE_S
    grace_s = GRACE_S if verdict.settled else _UNSETTLED_GRACE_S
    complete = at_rest and verdict.settled and not job.unseen
    return not living or age_s >= (SAME_MOMENT_S if complete else grace_s)


def is_hurried(job: JobSnapshot) -> bool:
    """After a death the launcher is already ending the job, and will not wait for py-spy."""
    return any(not (rank.alive or rank.finalising) for rank in job.ranks.values())


class SilenceJudge:
    def __init__(self, hear: Hear, warn: Callable[[object, str], None]) -> None:
        self._hear, self._warn = hear, warn
        self._silent_s = 0.0
        self._warned = False
        self.inspect_at_s = 0.0  # the length of silence at which to sample again

    def reset(self) -> None:
        self._silent_s, self._warned, self.inspect_at_s = 0.0, False, 0.0

    def weigh(self, hearing: Hearing, unusual_after_s: float) -> Findings | None:
        """Return findings only if they end the job."""
        if hearing.silent_s < self._silent_s:
            self.reset()
        if not (silent_s := hearing.silent_s):
            return None
        self._silent_s = silent_s
        timeout_s = timeout_in_force(hearing.job, hearing.hang_timeout_s)
        job = hearing.with_polls_as_waits((timeout_s or 60.0) / 2)
        verdict = explain_silence(job)
        phases = (rank for rank in job.ranks.values() if rank.phase != START_UP_CHECK)
        expected = any(rank.phase_timeout_s is not None for rank in phases)
        warn = silent_s >= unusual_after_s and not expected and not self._warned
        if warn and not verdict.waiting and limits.any_busy(verdict, hearing):
            warn = False  # nobody is kept waiting, and there is work going on
        due = silent_s >= limits.limit_s(job, verdict, hearing, timeout_s)
        # Once past the timeout, look anyway: a rank that seems busy may be spinning inside MPI.
        overdue = 0 < timeout_s <= silent_s and (verdict.waiting or _some_idle(verdict, hearing))
        if not (warn or ((due or overdue) and silent_s >= self.inspect_at_s)):
            return None

        busy = [r for r in verdict.culprits if (seen := hearing.activity(r)) and seen.busy]
        natively = (*busy, *verdict.culprits[:1], *verdict.waiting[:1])
        inspected = self._hear(Request(stacks=True, natively=natively))
        if not inspected or inspected.silent_s < silent_s:
            return None
        job = inspected.with_polls_as_waits((timeout_s or 60.0) / 2)
        job = corrected_by_stacks(job, inspected.samples)
        findings = Findings(job, explain_silence(job), silent_s, inspected)
        limit_s = limits.limit_s(job, findings.verdict, inspected, timeout_s)
        if inspected.silent_s >= limit_s:
            return self._condemn(findings)
        if due or overdue:
            self.inspect_at_s = min(inspected.silent_s + timeout_s / 2, limit_s)
        if warn:
            self._give_warning(findings, limit_s)
        return None

    def _condemn(self, findings: Findings) -> Findings | None:
        if all(sample.stack for sample in findings.hearing.samples.values()):
            return findings
        # The fallback for missing stacks may yet show a debugger's prompt.
        final = self._hear(Request(condemned=True))
        if not final or any(sample.at_debugger_prompt for sample in final.samples.values()):
            return None
        return Findings(findings.job, findings.verdict, findings.waited_s, final)

    def _give_warning(self, findings: Findings, limit_s: float) -> None:
        self._warned, verdict = True, findings.verdict
        if (verdict.culprits or verdict.waiting) and not limits.is_moving(findings):
            subject = verdict.cause, verdict.culprits, findings.line if verdict.culprits else None
            outlook = f" The limit is {limit_s:.0f} s." if math.isfinite(limit_s) else ""
            self._warn(subject, f"{warning(findings)}{outlook}")


def _some_idle(verdict: Verdict, hearing: Hearing) -> bool:
    """The busy ranks might then be waiting for those."""
    return any(seen and not seen.busy for seen in map(hearing.activity, verdict.culprits))
