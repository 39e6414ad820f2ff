"""Chooses among the faults that the evidence proves. It uses no clock and no I/O."""

from ddp_watchdog.diagnosis.blame import blame
from ddp_watchdog.diagnosis.deaths import first_end
from ddp_watchdog.diagnosis.hangs import if_they_may_join_again, traced_back
from ddp_watchdog.diagnosis.proofs import (
    find_early_exits,
    find_failed_exits,
    find_mismatch,
    find_unfinalised_exits,
)
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.verdict import Cause, Verdict


def find_proved_fault(job: JobSnapshot) -> Verdict | None:
    """Find a fault that no amount of waiting can cure."""
    verdict = _first_proof(job := if_they_may_join_again(job))
    return verdict and traced_back(verdict, job)


def _first_proof(job: JobSnapshot) -> Verdict | None:
    # A mismatch comes first, because the rank that it crashes is often not the odd one.
    if not (verdict := find_mismatch(job)) and (left := find_unfinalised_exits(job)):
        return blame(Cause.EXITED, left, job)
    verdict = verdict or first_end(job)
    if (not verdict or verdict.cause is Cause.CANCELLED) and (failed := find_failed_exits(job)):
        return blame(Cause.EXITED, failed, job)
    if verdict:
        # A launcher that loses a host ends the ranks of the others.
        lost = job.mute and verdict.cause in (Cause.CANCELLED, Cause.UNDECIDED)
        return blame(Cause.UNREACHABLE, job.mute, job) if lost else verdict
    gone = find_early_exits(job)
    return blame(Cause.EXITED, gone, job) if gone else None
