"""Decides when a job that makes no progress gets a warning, and when it has hung."""

import math
from collections.abc import Callable

from ddp_watchdog.diagnosis import limits
from ddp_watchdog.diagnosis.hangs import FINALIZE
from ddp_watchdog.diagnosis.review import explain_hang, with_network_in_doubt
from ddp_watchdog.diagnosis.silence import is_outside_the_job, timeout_in_force
from ddp_watchdog.model.conclusion import Conclusion, corrected_by_stacks
from ddp_watchdog.model.evidence import START_UP_CHECK
from ddp_watchdog.model.host_evidence import EvidenceRequest, JobEvidence
from ddp_watchdog.model.log import probe
from ddp_watchdog.model.verdict import Verdict
from ddp_watchdog.report.explain.causes import warning
from ddp_watchdog.report.symbols import with_symbols

Ask = Callable[[EvidenceRequest], JobEvidence | None]
_MOST_IDLE_SAMPLED = 8


class HangPolicy:
    """Samples stacks as a silence grows, warns once, and gives a verdict at the limit."""

    def __init__(self, ask: Ask, warn: Callable[[object, str], None]) -> None:
        self._ask, self._warn = ask, warn
        self._silent_s = 0.0
        self._warned = False
        self.inspect_at_s = 0.0  # the length of silence at which to sample again

    def reset(self) -> None:
        self._silent_s, self._warned, self.inspect_at_s = 0.0, False, 0.0

    def decide(self, evidence: JobEvidence, unusual_after_s: float) -> Conclusion | None:
        """Return a conclusion only if it ends the job."""
        if evidence.silent_s < self._silent_s:
            self.reset()
        if not (silent_s := evidence.silent_s):
            return None
        self._silent_s = silent_s
        timeout_s = timeout_in_force(evidence.job, evidence.hang_timeout_s)
        job = evidence.with_polls_as_waits((timeout_s or 60.0) / 2)
        verdict = explain_hang(job, evidence)
        phases = (rank for rank in job.ranks.values() if rank.phase != START_UP_CHECK)
        expected = any(rank.phase_timeout_s is not None for rank in phases)
        expected |= is_outside_the_job(job) and silent_s < evidence.hang_timeout_s / 2
        warn = silent_s >= unusual_after_s and not expected and not self._warned
        if warn and not verdict.waiting and limits.any_busy(verdict, evidence):
            warn = False  # nobody is kept waiting, and there is work going on
        due = silent_s >= limits.limit_s(job, verdict, evidence, timeout_s)
        # Once past the timeout, look anyway: a rank that seems busy may be spinning inside MPI.
        overdue = 0 < timeout_s <= silent_s and (
            verdict.waiting or verdict.call is FINALIZE or _some_idle(verdict, evidence)
        )
        if not (warn or ((due or overdue) and silent_s >= self.inspect_at_s)):
            return None

        busy = [r for r in verdict.culprits if (seen := evidence.activity(r)) and seen.busy]
        # On a crowded host, a rank that spins inside an unjournalled call can look idle too.
        natively = (*busy, *verdict.culprits[:_MOST_IDLE_SAMPLED], *verdict.waiting[:1])
        inspected = self._ask(EvidenceRequest(stacks=True, natively=natively))
        if not inspected or inspected.silent_s < silent_s:
            return None
        job = inspected.with_polls_as_waits((timeout_s or 60.0) / 2)
        job = corrected_by_stacks(job, inspected.samples)
        conclusion = Conclusion(job, explain_hang(job, inspected), silent_s, inspected)
        limit_s = limits.limit_s(job, conclusion.verdict, inspected, timeout_s)
        if inspected.silent_s >= limit_s:
            return self._confirm(conclusion)
        if due or overdue:
            self.inspect_at_s = min(inspected.silent_s + timeout_s / 2, limit_s)
        if warn:
            self._give_warning(conclusion, limit_s)
        return None

    def _confirm(self, conclusion: Conclusion) -> Conclusion | None:
        if all(sample.stack for sample in conclusion.evidence.samples.values()):
            return conclusion
        # The fallback for missing stacks may yet show a debugger's prompt.
        final = self._ask(EvidenceRequest(ending=True))
        if not final or any(sample.at_debugger_prompt for sample in final.samples.values()):
            return None
        return Conclusion(conclusion.job, conclusion.verdict, conclusion.waited_s, final)

    def _give_warning(self, conclusion: Conclusion, limit_s: float) -> None:
        self._warned, verdict = True, conclusion.verdict
        if (verdict.culprits or verdict.waiting) and not limits.is_moving(conclusion):
            subject = verdict.cause, verdict.culprits, conclusion.line if verdict.culprits else None
            text = warning_with_limit(
                lambda: warning(with_symbols(with_network_in_doubt(conclusion))), limit_s
            )
            self._warn(subject, text)


def warning_with_limit(describe: Callable[[], str], limit_s: float) -> str:
    """Describe a silence and say when it ends the job. If `describe` fails, use general words."""
    outlook = f" The limit is {limit_s:.0f} s." if math.isfinite(limit_s) else ""
    return probe(describe, "the job makes no progress.") + outlook


def _some_idle(verdict: Verdict, evidence: JobEvidence) -> bool:
    """The busy ranks might then be waiting for those."""
    return any(seen and not seen.busy for seen in map(evidence.activity, verdict.culprits))
