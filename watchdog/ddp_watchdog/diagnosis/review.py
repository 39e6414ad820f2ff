"""Verdicts that need more than the journals: the network, the stacks, and what all hosts say."""

from dataclasses import replace

from ddp_watchdog.diagnosis.deaths import with_hidden_error
from ddp_watchdog.diagnosis.flow import measure_flow
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.diagnosis.joining import find_failed_repeat, find_wrong_places
from ddp_watchdog.diagnosis.teardown import find_lingering
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import JobSnapshot, Kind
from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.model.verdict import Cause, Verdict


def explain_hang(job: JobSnapshot, evidence: JobEvidence) -> Verdict:
    """Find who holds the job up, whether it is starting, running or exiting."""
    return find_wrong_places(job) or find_lingering(job, evidence) or explain_silence(job)


def reviewed(conclusion: Conclusion) -> Conclusion:
    """Return the conclusion as it is to be reported, once the job is sure to end."""
    return with_hidden_error(with_network_in_doubt(conclusion))


def with_network_in_doubt(conclusion: Conclusion) -> Conclusion:
    """Withdraw a `transport` verdict unless evidence from the network supports it.

    The journals give that verdict whenever no rank is to blame, which alone proves nothing.
    """
    if conclusion.verdict.cause is not Cause.TRANSPORT or _points_at_the_network(conclusion):
        return conclusion
    verdict = find_wrong_places(conclusion.job)
    return replace(
        conclusion, verdict=verdict or replace(conclusion.verdict, cause=Cause.UNDECIDED)
    )


def _points_at_the_network(conclusion: Conclusion) -> bool:
    flow = measure_flow(conclusion.evidence)
    route = conclusion.evidence.route
    call = conclusion.verdict.call
    if flow.broken:
        return True
    if find_failed_repeat(conclusion.job, call):  # the same network served the first group
        return False
    # Our own calls have compared their arguments, and do nothing but move data.
    if call and call.kind is Kind.CHECKED and call.op != "init":
        return route.networked
    # A connection broke between two ranks that both still needed it, or the ports fell silent.
    lost = any(r.network_failed and not r.timed_out for r in conclusion.job.ranks.values())
    return (route.hosts != 1 or route.transport == "ib") and (lost or bool(flow.ports))
