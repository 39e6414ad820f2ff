"""Explains a job whose ranks are alive and make no progress."""

from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.report.explain.common import (
    Explanation,
    happened,
    line_or,
    noted,
    waiters,
)
from ddp_watchdog.report.explain.network import (
    transport_advice,
    transport_evidence,
    transport_summary,
)
from ddp_watchdog.report.explain.teardown import in_teardown, is_in_teardown
from ddp_watchdog.report.explain.waits import wait_advice, wait_of_rank, wait_sentence
from ddp_watchdog.report.phrases import (
    name_hosts,
    name_ranks,
    size_text,
)


def stalled(conclusion: Conclusion) -> Explanation:
    evidence = waiters(conclusion) or [f"No rank made a call for {conclusion.waited_s:.0f} s."]
    culprit = conclusion.culprit
    activity = conclusion.evidence.activity(culprit.rank)
    if activity:
        evidence.append(
            f"Rank {culprit.rank} (pid {culprit.pid}) was alive and "
            f"{'busy' if activity.busy else 'idle'}: {activity.cores:.0%} of a core and "
            f"{size_text(round(activity.bytes_per_s))}/s of I/O, children included."
        )
    line = line_or(conclusion, f"rank {culprit.rank}")
    advice = [
        f"Check whether the work at {line} can loop for ever."
        if activity and activity.busy
        else wait_advice(conclusion),
        "If the wait is expected, raise --hang-timeout or DDP_HANG_TIMEOUT. A job that has "
        'mpi-ddp can also wrap it in ddp.phase("name", timeout_s=3600).',
    ]
    if not culprit.counts:
        advice[1] = "If the start takes that long, set DDP_START_TIMEOUT."
    if any(rank.timed_out for rank in conclusion.job.ranks.values()):
        advice[1] = "If the wait is expected, give the process group a longer `timeout=`."
    if activity and activity.starved:
        advice[0] = f"It mostly waited for a core. Find what else runs on {culprit.host}."
    if (wait := wait_of_rank(conclusion, culprit.rank)) and wait.kind == "gpu":
        advice[0] = wait_advice(conclusion)
        stuck = happened(conclusion, "stalled waiting for its GPU", "stalled")
        return Explanation(f"{stuck}.", evidence, advice)
    summary = f"{happened(conclusion, 'stalled')}{noted(culprit)}.{wait_sentence(conclusion)}"
    words = Explanation(summary, evidence, advice)
    return in_teardown(conclusion, words) if is_in_teardown(conclusion) else words


def stopped(conclusion: Conclusion) -> Explanation:
    summary = f"{happened(conclusion, 'was stopped', 'were stopped')}."
    advice = f"Find what sent SIGSTOP or SIGTSTP to pid {conclusion.culprit.pid}."
    if conclusion.culprit.in_kernel:
        summary = f"{happened(conclusion, 'was stuck in the kernel', 'were stuck in the kernel')}."
        advice = (
            f"Check the file systems and drivers of {conclusion.culprit.host}, and its `dmesg`."
        )
        if sentence := wait_sentence(conclusion):
            summary, advice = summary + sentence, wait_advice(conclusion)
    elif (wait := wait_of_rank(conclusion, conclusion.culprit.rank)) and wait.kind == "input":
        summary, advice = summary + wait_sentence(conclusion), wait_advice(conclusion)
    return Explanation(summary, waiters(conclusion), [advice])


def transport(conclusion: Conclusion) -> Explanation:
    evidence = [*waiters(conclusion), *transport_evidence(conclusion)]
    return Explanation(transport_summary(conclusion), evidence, transport_advice(conclusion))


def unreachable(conclusion: Conclusion) -> Explanation:
    culprits = conclusion.verdict.culprits
    hosts = name_hosts(conclusion.rank(rank).host for rank in culprits)
    evidence = "No evidence has come from there, although the run folder works."
    advice = f"Check that {hosts} is up, and can reach the run folder. Leave it out if not."
    if hosts.startswith("hosts"):
        advice = "Check that they are up, and can reach the run folder. Leave them out if not."
    summary = f"unreachable: {hosts}, with {name_ranks(culprits)}, stopped answering."
    return Explanation(summary, [*waiters(conclusion), evidence], [advice])
