"""Explains a hang that the timeout of Gloo or NCCL has ended, as our own would have."""

from dataclasses import replace

from ddp_watchdog.diagnosis.blame import blame
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.model.evidence import MAY_PASS_ALONE, Call, Counts, JobSnapshot, RankSnapshot
from ddp_watchdog.model.verdict import Cause, Verdict


def explain_timeouts(job: JobSnapshot, noticed: list[RankSnapshot]) -> Verdict:
    """`job` is as it stood before the end. `noticed` are the victims, whose calls failed."""
    timed_out = {rank.rank for rank in noticed if rank.timed_out}
    timed_out |= {rank.rank for rank in job.ranks.values() if rank.library_failure == "timeout"}
    witness = job.ranks[min(timed_out)]
    ranks = {n: _with_its_waits(rank, witness, timed_out) for n, rank in job.ranks.items()}
    job = replace(job, ranks=ranks)
    verdict = explain_silence(job)
    if verdict.cause is not Cause.TRANSPORT:
        return verdict
    late = _failed_at_once(noticed) or _got_through(job, timed_out, job.ranks[witness.rank])
    return blame(Cause.STALLED, late, job) if late else verdict


def _with_its_waits(rank: RankSnapshot, witness: RankSnapshot, timed_out: set[int]) -> RankSnapshot:
    """Count the polls of a rank that is still alive as waits, since the timeout has passed."""
    calls = rank.waits or tuple(call._replace(either=False) for call in rank.polled if call.main)
    if witness.library_failure and rank.rank not in timed_out:
        # In an earlier call than the witness's, it would have timed out too. So it holds the GIL,
        # and could not note that call's end.
        calls = tuple(call for call in calls if not _all_passed(witness, call))
    return replace(rank, waits=calls)


def _all_passed(rank: RankSnapshot, call: Call) -> bool:
    """Whether the rank has finished that collective, which shows that every member took part."""
    is_done = rank.counts.get(call.comm, Counts()).completed >= call.seq
    return call.collective and is_done and not MAY_PASS_ALONE.fullmatch(call.op)


def _failed_at_once(noticed: list[RankSnapshot]) -> list[int]:
    """List the ranks that came after the others had closed their connections."""
    brief_s = max(rank.waited_until_failure_s for rank in noticed) / 10
    return [r.rank for r in noticed if not r.timed_out and 0 < r.waited_until_failure_s < brief_s]


def _got_through(job: JobSnapshot, timed_out: set[int], witness: RankSnapshot) -> list[int]:
    """List the ranks that came in the minute between NCCL's timeout and its abort.

    The call then ends well for them, but the ranks that had waited are aborted all the same.
    """
    others = [rank for rank in job.ranks.values() if rank.rank not in timed_out]
    calls = witness.waits if witness.library_failure else ()
    return [rank.rank for rank in others if any(_all_passed(rank, call) for call in calls)]
