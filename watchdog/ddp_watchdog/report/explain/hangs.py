"""Explains a job whose ranks are alive and make no progress."""

from ddp_watchdog.model.findings import Findings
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


def stalled(findings: Findings) -> Explanation:
    evidence = waiters(findings) or [f"No rank made a call for {findings.waited_s:.0f} s."]
    culprit = findings.culprit
    activity = findings.evidence.activity(culprit.rank)
    if activity:
        evidence.append(
            f"Rank {culprit.rank} (pid {culprit.pid}) was alive and "
            f"{'busy' if activity.busy else 'idle'}: {activity.cores:.0%} of a core and "
            f"{size_text(round(activity.bytes_per_s))}/s of I/O, children included."
        )
    line = line_or(findings, f"rank {culprit.rank}")
    advice = [
        f"Check whether the work at {line} can loop for ever."
        if activity and activity.busy
        else wait_advice(findings),
        "If the wait is expected, raise --hang-timeout or DDP_HANG_TIMEOUT. A job that has "
        'mpi-ddp can also wrap it in ddp.phase("name", timeout_s=3600).',
    ]
    if not culprit.counts:
        advice[1] = "If the start takes that long, set DDP_START_TIMEOUT."
    if any(rank.timed_out for rank in findings.job.ranks.values()):
        advice[1] = "If the wait is expected, give the process group a longer `timeout=`."
    if activity and activity.starved:
        advice[0] = f"It mostly waited for a core. Find what else runs on {culprit.host}."
    if (wait := wait_of_rank(findings, culprit.rank)) and wait.kind == "gpu":
        advice[0] = wait_advice(findings)
        stuck = happened(findings, "stalled waiting for its GPU", "stalled")
        return Explanation(f"{stuck}.", evidence, advice)
    summary = f"{happened(findings, 'stalled')}{noted(culprit)}.{wait_sentence(findings)}"
    words = Explanation(summary, evidence, advice)
    return in_teardown(findings, words) if is_in_teardown(findings) else words


def stopped(findings: Findings) -> Explanation:
    summary = f"{happened(findings, 'was stopped', 'were stopped')}."
    advice = f"Find what sent SIGSTOP or SIGTSTP to pid {findings.culprit.pid}."
    if findings.culprit.in_kernel:
        summary = f"{happened(findings, 'was stuck in the kernel', 'were stuck in the kernel')}."
        advice = f"Check the file systems and drivers of {findings.culprit.host}, and its `dmesg`."
        if sentence := wait_sentence(findings):
            summary, advice = summary + sentence, wait_advice(findings)
    elif (wait := wait_of_rank(findings, findings.culprit.rank)) and wait.kind == "input":
        summary, advice = summary + wait_sentence(findings), wait_advice(findings)
    return Explanation(summary, waiters(findings), [advice])


def transport(findings: Findings) -> Explanation:
    evidence = [*waiters(findings), *transport_evidence(findings)]
    return Explanation(transport_summary(findings), evidence, transport_advice(findings))


def unreachable(findings: Findings) -> Explanation:
    culprits = findings.verdict.culprits
    hosts = name_hosts(findings.rank(rank).host for rank in culprits)
    evidence = "No evidence has come from there, although the run folder works."
    advice = f"Check that {hosts} is up, and can reach the run folder. Leave it out if not."
    if hosts.startswith("hosts"):
        advice = "Check that they are up, and can reach the run folder. Leave them out if not."
    summary = f"unreachable: {hosts}, with {name_ranks(culprits)}, stopped answering."
    return Explanation(summary, [*waiters(findings), evidence], [advice])
