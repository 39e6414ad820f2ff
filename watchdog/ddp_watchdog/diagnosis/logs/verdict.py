"""Chooses the verdict on a job's logs, by the strongest evidence that they hold."""

from dataclasses import replace

from ddp_watchdog.diagnosis.blame import blame
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.diagnosis.logs.ends import Decision, Ends, without_survived_errors
from ddp_watchdog.diagnosis.logs.size import Extent, find_extent
from ddp_watchdog.diagnosis.logs.snapshot import make_snapshot
from ddp_watchdog.diagnosis.logs.timeouts import with_places
from ddp_watchdog.diagnosis.proofs import find_mismatch
from ddp_watchdog.diagnosis.wait_graph import WaitGraph
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Failure, JobSnapshot, RankSnapshot
from ddp_watchdog.model.log_evidence import (
    WORLD,
    Basis,
    Error,
    Event,
    Fact,
    FromLogs,
    GroupStatus,
    LogEvidence,
    StallWarning,
    Timeout,
)
from ddp_watchdog.model.verdict import Cause, odd_ones_out

_COLLECTIVES = ("allreduce", "allgather", "alltoall", "barrier", "bcast", "reduce_scatter")


def diagnose_logs(evidence: LogEvidence) -> Conclusion | None:
    """Return None if the logs show no failure."""
    evidence = Ends(with_places(without_survived_errors(evidence))).with_named_victims()
    extent, ends = find_extent(evidence), Ends(evidence)
    job = make_snapshot(evidence, extent.size)
    mismatch = find_mismatch(job)
    cancelled = _cancelled(evidence, ends)
    # Dumps that were written as the job was cancelled differ by chance, as in any running job.
    may_have_hung = bool(ends.timeouts or not cancelled)
    decision = (
        ends.out_of_memory()
        or ends.killed()
        or ends.own_error()
        or (mismatch and Decision(Cause.MISMATCH, Basis.CALLS_DIFFER, ends.timeouts))
        or _library_saw_mismatch(evidence)
        or _host_lost(evidence)
        or ends.failed_exit()
        or (may_have_hung and ends.early_exit(extent.size))
        or (may_have_hung and _behind(evidence, job, ends))
        or _horovod(evidence, extent)
        or (may_have_hung and _silence(job, extent, ends))
        or cancelled
        or _no_cause(evidence, ends)
    )
    if not decision:
        return None
    job = _with_culprits(job, decision)
    verdict = blame(decision.cause, decision.culprits, job)
    if mismatch and decision.basis is Basis.CALLS_DIFFER:
        # If the ranks that we know nothing of could change the majority, nobody is blamed.
        verdict = mismatch if mismatch.settled else replace(verdict, versions=mismatch.versions)
    silent = [r for r in range(extent.size) if r not in job.ranks or not job.ranks[r].waits]
    logs = FromLogs(evidence, decision.basis, decision.facts, silent, extent.is_known)
    waited_ms = max((timeout.ran_ms for timeout in evidence.of(Timeout)), default=0)
    return Conclusion(job, verdict, waited_ms / 1000, logs=logs)


def _with_culprits(job: JobSnapshot, decision: Decision) -> JobSnapshot:
    """Give each culprit its error, and no wait: its last call may only have seemed unfinished."""
    errors = {f.rank: f for f in decision.facts if isinstance(f, Error) and f.kind == "exception"}
    ranks = dict(job.ranks)
    for number in decision.culprits:
        rank = ranks.get(number) or RankSnapshot(number, forgot_communicators=True)
        if error := errors.get(number) or errors.get(None):
            failure = Failure(error.kind, error.message, error.stack, error.traceback)
            rank = replace(rank, failure=failure)
        ranks[number] = rank if decision.basis is Basis.OTHER_CALLS else replace(rank, waits=())
    return replace(job, ranks=ranks)


def _library_saw_mismatch(evidence: LogEvidence) -> Decision | None:
    """The rank that notices is often not the one that differs."""
    errors = [error for error in evidence.of(Error) if error.kind == "mismatch"]
    facts = [*errors, *evidence.notices(Event.SIZES_DIFFER)]
    return Decision(Cause.MISMATCH, Basis.LIBRARY_SAW_MISMATCH, facts) if facts else None


def _host_lost(evidence: LogEvidence) -> Decision | None:
    notices = sorted(evidence.notices(Event.HOST_LOST), key=lambda notice: not notice.host)
    return Decision(Cause.UNREACHABLE, Basis.HOST_LOST, notices) if notices else None


def _behind(evidence: LogEvidence, job: JobSnapshot, ends: Ends) -> Decision | None:
    """Find ranks whose own counts show that they never made a call that others wait in."""
    graph = WaitGraph(job)
    late = sorted(graph.awaited_by(graph.waiters, surely=True) - graph.waiters.keys())
    if not late:
        verdict = explain_silence(job) if len(graph.cycle_members()) > 1 else None
        if not verdict or verdict.cause not in (Cause.DEADLOCK, Cause.MISMATCH):
            return None
        return Decision(verdict.cause, Basis.OTHER_CALLS, ends.timeouts, verdict.culprits)
    statuses = [status for status in evidence.of(GroupStatus) if status.rank in late]
    # A log has only the default group's counts, and one late rank may wait for another elsewhere.
    has_subgroups = any(c.comm != WORLD for r in job.ranks.values() for c in r.waits if c.seq)
    if has_subgroups and len(late) > 1 and not evidence.dumps:
        return None
    return Decision(Cause.STALLED, Basis.BEHIND, [*statuses, *ends.timeouts], late)


def _horovod(evidence: LogEvidence, extent: Extent) -> Decision | None:
    """Horovod only warns, so its warning counts only if no progress follows."""
    warnings = [each for each in evidence.of(StallWarning) if not evidence.goes_on_after(each)]
    if not warnings:
        return None
    warning, everybody = warnings[-1], frozenset(range(extent.size))
    missing = [everybody - r if warning.lists_ready_ranks else r for _, r in warning.tensors]
    if always := frozenset.intersection(*missing):
        return Decision(Cause.STALLED, Basis.HOROVOD, [warning], sorted(always))
    if frozenset.union(*missing) != everybody or not all(missing):
        return Decision(Cause.UNDECIDED, Basis.HOROVOD, [warning])
    # Each rank lacks some tensor that another has submitted, so they are in different calls.
    sides = {rank: tuple(rank in ranks for ranks in missing) for rank in everybody}
    return Decision(Cause.MISMATCH, Basis.HOROVOD, [warning], odd_ones_out(sides))


def _silence(job: JobSnapshot, extent: Extent, ends: Ends) -> Decision | None:
    """Blame a rank for its silence only if every other rank of the job is known to have waited.

    The first rank to give up makes the launcher end the rest. So of two silent ranks, one may be
    a victim whose own timeout was yet to come.
    """
    waiters = {rank.rank for rank in job.ranks.values() if rank.waits}
    if not (ends.timeouts or (waiters and not ends.victims)):
        return None
    silent = set(range(extent.size)) - waiters
    if not silent and (error := ends.error_behind_a_wait()):
        return error
    facts = [*ends.timeouts, *(each for each in ends.victims if isinstance(each, Error))]
    calls = {rank: job.ranks[rank].waits[0] for rank in waiters}
    # A traceback names a call but not its number. As with stacks, it takes every rank to tell.
    from_tracebacks = all(not call.seq and call.op in _COLLECTIVES for call in calls.values())
    odd = odd_ones_out({rank: call.op for rank, call in calls.items()})
    if odd and from_tracebacks and extent.is_known and not silent:
        return Decision(Cause.MISMATCH, Basis.OTHER_CALLS, facts, odd)
    # A rank that has printed its counts is not silent, and they have not shown it to be behind.
    has_counts = any(job.ranks[rank].counts for rank in silent & job.ranks.keys())
    is_sure = extent.is_known and len(silent) == 1 and silent <= extent.covered
    if is_sure and not has_counts and all(each.rank is not None for each in ends.timeouts):
        return Decision(Cause.STALLED, Basis.SILENCE, facts, sorted(silent))
    return Decision(Cause.UNDECIDED, Basis.SILENCE, facts)


def _cancelled(evidence: LogEvidence, ends: Ends) -> Decision | None:
    stops = evidence.notices(Event.JOB_CANCELLED) or evidence.notices(Event.LAUNCHER_SIGNALLED)
    interrupts = [error for error in evidence.of(Error) if error.kind == "interrupt"]
    facts: list[Fact] = [*stops] if stops or ends.unasked else [*ends.exits, *interrupts]
    return Decision(Cause.CANCELLED, Basis.CANCELLED, facts) if facts else None


def _no_cause(evidence: LogEvidence, ends: Ends) -> Decision | None:
    """The job has failed, but nothing shows why."""
    crashes = [n for n in evidence.notices(Event.NATIVE_CRASH) if not evidence.goes_on_after(n)]
    facts = [*ends.victims, *crashes, *ends.unasked, *evidence.notices(Event.STEP_CANCELLED)]
    return ends.error_behind_a_wait() or (
        Decision(Cause.UNDECIDED, Basis.NO_CAUSE, facts) if facts else None
    )
