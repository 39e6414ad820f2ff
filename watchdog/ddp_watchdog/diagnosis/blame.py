"""Completes a verdict with the ranks that its culprits hold up, and the call to name."""

from collections import Counter
from collections.abc import Iterable

from ddp_watchdog.diagnosis.wait_graph import has_entered
from ddp_watchdog.model.evidence import Call, JobSnapshot
from ddp_watchdog.model.verdict import Cause, Verdict


def blame(cause: Cause, culprits: Iterable[int], job: JobSnapshot) -> Verdict:
    blamed = set(culprits)
    waiters = [
        rank
        for rank in job.ranks.values()
        if rank.waits and (cause is Cause.DEADLOCK or rank.rank not in blamed)
    ]
    calls = [call for rank in waiters for call in rank.waits]
    tally = Counter((call.comm, call.op, call.seq) for call in calls)
    some_culprits = [job.ranks[rank] for rank in sorted(blamed)[:8] if rank in job.ranks]

    def weight(call: Call) -> tuple[bool, bool, int, int]:
        """Prefer a call that a culprit holds up directly, and then the one with the most ranks."""
        direct = call.peer in blamed or (
            call.collective
            and any(call.comm in r.counts and not has_entered(r, call) for r in some_culprits)
        )
        ranks_in_it = tally[call.comm, call.op, call.seq]
        return call.main, direct, ranks_in_it, -len(job.members(call.comm))

    waiting = tuple(sorted(rank.rank for rank in waiters))
    return Verdict(cause, tuple(sorted(blamed)), waiting, max(calls, key=weight, default=None))
