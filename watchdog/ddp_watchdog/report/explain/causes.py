"""Chooses the explanation for each cause."""

from collections.abc import Callable

from ddp_watchdog.diagnosis.limits import any_writes
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.verdict import Cause, Verdict
from ddp_watchdog.report.explain import deadlocks, endings, exits, hangs, mismatches
from ddp_watchdog.report.explain.common import (
    Explanation,
    happened,
    waiters,
)
from ddp_watchdog.report.explain.from_stacks import explain_from_stacks
from ddp_watchdog.report.explain.joining import failed_to_join
from ddp_watchdog.report.explain.unfinished import left_with_a_call_under_way
from ddp_watchdog.report.phrases import (
    name_ranks,
)


def explain(conclusion: Conclusion) -> Explanation:
    if conclusion.logs:
        # Every watched job loads this module as it starts, and need not load that one.
        from ddp_watchdog.report.explain.from_logs import explain_from_logs

        return explain_from_logs(conclusion, conclusion.logs)
    if conclusion.stacks_only:
        return explain_from_stacks(conclusion, conclusion.stacks_only, _explain_cause)
    return _explain_cause(conclusion)


def _explain_cause(conclusion: Conclusion) -> Explanation:
    cause, call = conclusion.verdict.cause, conclusion.verdict.call
    in_init = (
        call and cause in (Cause.MISMATCH, Cause.UNDECIDED) and failed_to_join(conclusion, call)
    )
    left = cause is Cause.EXITED and left_with_a_call_under_way(conclusion)
    words = in_init or left or _EXPLAINERS[cause](conclusion)
    if timed_out := [rank for rank in conclusion.job.ranks.values() if rank.timed_out]:
        waited_s = max(rank.waited_until_failure_s for rank in timed_out)
        after = f" after {waited_s:.0f} s" if waited_s else ""
        ranks = name_ranks(rank.rank for rank in timed_out)
        route = conclusion.evidence.route
        whose = route.library if route.is_on_gpus else "The program"
        words.evidence.append(f"{whose}'s own timeout ran out{after}, on {ranks}.")
    return words


def bare_explanation(verdict: Verdict) -> Explanation:
    """For when `explain` itself fails."""
    blamed = f": {name_ranks(verdict.culprits)}" if verdict.culprits else ""
    return Explanation(f"{verdict.cause.value}{blamed}.", [], ["Compare the stacks below."])


def warning(conclusion: Conclusion) -> str:
    """One line about a job that may yet recover."""
    verdict = conclusion.verdict
    if verdict.cause is Cause.STALLED:
        opening = f"{happened(conclusion, 'is late', 'are late')}."
    else:
        opening = explain(conclusion).summary
    quiet = f"No call has completed for {conclusion.waited_s:.0f} s."
    if any_writes(verdict, conclusion.evidence) and not verdict.waiting:
        quiet += " The job still writes output, and is left to run for as long as it does."
    return " ".join([opening, *(waiters(conclusion) or [quiet])])


_EXPLAINERS: dict[Cause, Callable[[Conclusion], Explanation]] = {
    Cause.STALLED: hangs.stalled,
    Cause.STOPPED: hangs.stopped,
    Cause.CRASHED: endings.crashed,
    Cause.EXITED: exits.exited,
    Cause.MISMATCH: mismatches.disagreement,
    Cause.DIVERGED: mismatches.disagreement,
    Cause.TRANSPORT: hangs.transport,
    Cause.UNREACHABLE: hangs.unreachable,
    Cause.DEADLOCK: deadlocks.deadlock,
    Cause.CANCELLED: endings.cancelled,
    Cause.UNDECIDED: endings.undecided,
}
