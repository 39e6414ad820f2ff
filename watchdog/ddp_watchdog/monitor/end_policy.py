"""Decides when a job is to be ended. It gathers evidence and warns, and the monitor acts."""

from collections.abc import Callable
from dataclasses import replace

from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.deaths import SAME_MOMENT_S
from ddp_watchdog.diagnosis.proofs import find_failed_exits
from ddp_watchdog.diagnosis.review import reviewed
from ddp_watchdog.diagnosis.silence import timeout_in_force
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.host_evidence import EvidenceRequest, JobEvidence
from ddp_watchdog.model.verdict import Cause, Verdict
from ddp_watchdog.monitor.hang_policy import HangPolicy
from ddp_watchdog.monitor.timeout_grace import TimeoutGrace
from ddp_watchdog.peers.exchange import EvidenceExchange
from ddp_watchdog.peers.status import PUBLISH_EVERY_S
from ddp_watchdog.sources.collector import HostCollector

_GRACE_S = 2.0  # for the other ranks to reach the call in which they will wait
_UNSETTLED_GRACE_S = 10.0  # while ranks yet to arrive could change the majority
_TO_NOTE_AN_ERROR_S = 1.2
_POLL_GAP_S = 1.5  # while proving an exit: a rank that tests this often is still testing

_URGENT_S = PUBLISH_EVERY_S + 1  # for other hosts to answer once a fault is proved
_DEFER_S = 2 * _URGENT_S  # for a host that has asked urgently to report
_STAGGER_S = 1.5  # so that one host asks, not all
_LONGEST_GAP_S = 30.0


def _provable(evidence: JobEvidence) -> JobSnapshot:
    """Return the snapshot that proofs may use, in which polling for a collective is a wait.

    Polling for a message proves nothing, since the program may give that up.
    """
    return evidence.with_polls_as_waits(_POLL_GAP_S, collectives_only=True)


def _is_ready(job: JobSnapshot, verdict: Verdict, age_s: float) -> bool:
    """Whether a proved fault has stood for long enough to be reported."""
    living = [rank for rank in job.ranks.values() if rank.alive]
    at_rest = all(rank.waits or rank.finalising for rank in living)
    if verdict.cause is Cause.CANCELLED:
        # Ranks that handle the signal may be saving their work.
        return not living or (at_rest and age_s >= _GRACE_S)
    if verdict.cause is Cause.EXITED:
        return age_s >= _GRACE_S
    grace_s = _GRACE_S if verdict.settled else _UNSETTLED_GRACE_S
    complete = at_rest and verdict.settled and not job.unseen
    # A rank that waits in the wrong call needs a moment to say that it is handling an error.
    at_least_s = _TO_NOTE_AN_ERROR_S if verdict.versions else SAME_MOMENT_S
    return not living or age_s >= (at_least_s if complete else grace_s)


class EndPolicy:
    """Ends a job shortly after a proved fault, and for anything else only after the timeout."""

    def __init__(self, collector: HostCollector, say: Callable[[str], None]) -> None:
        self._collector = collector
        self._say = say
        self.exchange: EvidenceExchange | None = None  # if the job has other hosts
        self.proved: Verdict | None = None  # by this host's journals alone
        self._proved_at = 0.0
        self._hang = HangPolicy(self._ask, self._warn)
        self._timeout_grace = TimeoutGrace(collector, self._let_ranks_raise)
        self._ask_at_s: float | None = None  # the length of silence at which to ask other hosts
        self._warned_about: set[object] = set()

    def decide(self) -> Conclusion | None:
        """Return the conclusion that ends the job, or None. Call it after each look."""
        local = JobEvidence([self._collector.evidence()])
        self._follow_proof(_provable(local))
        if self.exchange and self.exchange.serve(alert=bool(self.proved)):
            self._plan_to_ask(JobEvidence([self._collector.evidence()]), _STAGGER_S)
        if (self.exchange and self.exchange.ended) or self._timeout_grace.is_running():
            return None
        found = self._after_proof(local, self.proved) if self.proved else self._after_silence(local)
        found = found and self._timeout_grace.review(found)
        return found and reviewed(found)

    def _let_ranks_raise(self) -> None:
        request = EvidenceRequest(times_out=True)
        if self.exchange:  # the question must stay up, although this host's ranks move on
            self.exchange.ask(request, None, lambda: False)
        else:
            self._collector.evidence(request)

    def _follow_proof(self, job: JobSnapshot) -> None:
        """Update the proved fault, and the time since which it has held."""
        verdict = find_proved_fault(job)
        earlier = self.proved
        # A mismatch that MPI lets pass soon leaves the journals, so keep the verdict that saw most.
        if earlier and earlier.versions and earlier.call:
            same = verdict and verdict.call and verdict.call.seq == earlier.call.seq
            fuller = verdict and same and len(verdict.versions) >= len(earlier.versions)
            decides = verdict and verdict.versions and verdict.settled and not earlier.settled
            verdict = verdict if fuller or decides else earlier
        # A message may still be in flight, so the clock restarts if an exit holds up another call.
        in_doubt = verdict and verdict.cause is Cause.EXITED and not find_failed_exits(job)
        if not earlier or (verdict and in_doubt and earlier.call != verdict.call):
            self._proved_at = self._collector.clock.monotonic()
        self.proved = verdict

    def _ask(self, request: EvidenceRequest, urgent_s: float | None = None) -> JobEvidence | None:
        """Gather evidence from all hosts. A request that is not urgent is dropped on any news."""
        collector = self._collector
        if not self.exchange:
            return JobEvidence([collector.evidence(request)])

        def interrupted() -> bool:
            over = not collector.silence.seconds or find_proved_fault(collector.job)
            return urgent_s is None and bool(over)

        return self.exchange.ask(request, urgent_s, interrupted)

    def _after_proof(self, local: JobEvidence, verdict: Verdict) -> Conclusion | None:
        job = _provable(local)
        exchange = self.exchange
        age_s = self._collector.clock.monotonic() - self._proved_at
        if not _is_ready(job, replace(verdict, settled=True) if exchange else verdict, age_s):
            return None
        if not exchange:
            return self._conclude(job, verdict)
        if self._collector.clock_s - exchange.answered_urgently_at_s < _DEFER_S:
            return None
        if not (evidence := self._ask(EvidenceRequest(), _URGENT_S)):
            return None
        if whole := find_proved_fault(_provable(evidence)):
            job = _provable(evidence)
            verdict = whole
        # Other hosts' ranks may yet change the majority, or be saving their work.
        open_ended = not verdict.settled or verdict.cause is Cause.CANCELLED
        if open_ended and not _is_ready(job, verdict, age_s):
            return None
        return self._conclude(job, verdict, evidence)

    def _conclude(
        self, job: JobSnapshot, verdict: Verdict, evidence: JobEvidence | None = None
    ) -> Conclusion | None:
        # After a death the launcher is already ending the job, and will not wait for py-spy.
        # But not every launcher ends a stalled rank whose victims have timed out.
        culprits = [job.ranks[rank] for rank in verdict.culprits if rank in job.ranks]
        is_left_behind = verdict.cause is Cause.STALLED and any(rank.alive for rank in culprits)
        stacks = is_left_behind or not job.has_a_death
        if stacks or not evidence:
            evidence = self._ask(EvidenceRequest(stacks, ending=True), _URGENT_S)
        return Conclusion(job, verdict, evidence=evidence) if evidence else None

    def _after_silence(self, local: JobEvidence) -> Conclusion | None:
        silence = self._collector.silence
        if not silence.seconds:
            self._hang.reset()
            self._ask_at_s = None
            return None
        if not self.exchange:
            return self._hang.decide(local, silence.unusual_after_s)
        if silence.seconds < self._time_to_ask_s(local):
            return None
        if not (evidence := self._ask(EvidenceRequest())):
            return None
        if verdict := find_proved_fault(job := _provable(evidence)):
            # A cancelled job is left to the hosts whose ranks were signalled.
            if verdict.cause is not Cause.CANCELLED and _is_ready(job, verdict, silence.seconds):
                return self._conclude(job, verdict, evidence)
        elif conclusion := self._hang.decide(evidence, silence.unusual_after_s):
            return conclusion
        self._plan_to_ask(evidence)
        return None

    def _time_to_ask_s(self, local: JobEvidence) -> float:
        if self._ask_at_s is not None:
            return self._ask_at_s
        ranks = _provable(local).ranks
        timeout_s = timeout_in_force(local.job, local.hang_timeout_s)
        waits = any(rank.waits or rank.finalising for rank in ranks.values())
        first_s = _GRACE_S if waits else self._collector.silence.unusual_after_s
        return min(first_s, timeout_s or first_s) + (0 if 0 in ranks else _STAGGER_S)

    def _plan_to_ask(self, evidence: JobEvidence, slack_s: float = 0.0) -> None:
        """Schedule the next request to other hosts: at growing gaps, and when a limit is due."""
        silence = self._collector.silence
        timeout_s = timeout_in_force(evidence.job, evidence.hang_timeout_s)
        marks = silence.unusual_after_s, timeout_s, self._hang.inspect_at_s
        gaps = [mark_s - evidence.silent_s for mark_s in marks if mark_s > evidence.silent_s]
        gap_s = min(silence.seconds, timeout_s / 2 or _LONGEST_GAP_S, _LONGEST_GAP_S, *gaps)
        self._ask_at_s = silence.seconds + gap_s + slack_s

    def _warn(self, subject: object, text: str) -> None:
        if subject not in self._warned_about:
            self._warned_about.add(subject)
            if not self.exchange or self.exchange.claim(subject):
                self._say(f"ddp: warning: {text}")
