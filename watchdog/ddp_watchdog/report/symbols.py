"""Puts names to the addresses in compiled ranks' records. It is slow, so only a report does it."""

from dataclasses import replace

from ddp_watchdog.model.evidence import Call, Failure, RankSnapshot
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.frames import telling_frame
from ddp_watchdog.model.host_evidence import HostEvidence
from ddp_watchdog.system.symbols import is_address, named


def with_symbols(findings: Findings) -> Findings:
    job, verdict, evidence = findings.job, findings.verdict, findings.evidence
    return replace(
        findings,
        job=replace(job, ranks={number: _rank(rank) for number, rank in job.ranks.items()}),
        verdict=replace(verdict, versions={r: _call(c) for r, c in verdict.versions.items()}),
        evidence=replace(evidence, hosts=list(map(_host, evidence.hosts))),
    )


def _host(host: HostEvidence) -> HostEvidence:
    samples = {rank: replace(s, stack=named(s.stack)) for rank, s in host.samples.items()}
    return replace(host, samples=samples)


def _rank(rank: RankSnapshot) -> RankSnapshot:
    sites = [call.site for call in rank.waits if call.site]
    if not (rank.failure or rank.noted or rank.last_stack or any(map(is_address, sites))):
        return rank
    return replace(
        rank,
        waits=tuple(map(_call, rank.waits)),
        failure=_failure(rank.failure),
        noted=_failure(rank.noted),
        last_stack=named(rank.last_stack),
    )


def _failure(failure: Failure | None) -> Failure | None:
    return failure and replace(failure, stack=named(failure.stack))


def _call(call: Call) -> Call:
    if not (call.site and is_address(call.site)):
        return call
    return call._replace(site=telling_frame(named((call.site,))))
