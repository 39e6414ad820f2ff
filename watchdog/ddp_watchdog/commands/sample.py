"""`ddp attach --sample`: why a job that was started with no help from us is slow."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddp_watchdog.diagnosis.running.history import PARTS
from ddp_watchdog.diagnosis.running.reasons import find_reason
from ddp_watchdog.diagnosis.running.slowness import Pattern, suspect
from ddp_watchdog.launch.settings import Settings
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.finding import Finding
from ddp_watchdog.model.trends import Pace, SampledHost
from ddp_watchdog.report.explain.slowness import slow_finding
from ddp_watchdog.report.findings import finding_text, save_finding, time_table
from ddp_watchdog.report.phrases import name_ranks
from ddp_watchdog.system.records import encode


def tell(hosts: Sequence[SampledHost], settings: Settings, as_json: bool) -> None:
    """Print and save the findings, with a table of where each rank's time went."""
    paces = {pace.rank: pace for host in hosts for pace in host.paces}
    times = {rank: pace.windows[0].parts for rank, pace in sorted(paces.items()) if pace.windows}
    if not times:
        raise UsageError(
            "The ranks' stacks could not be sampled, or the job has ended.\n"
            "Run `ddp attach` without --sample, which says what is missing."
        )
    # One long pause is not slowness, so the job must have moved in every part of the time.
    has_moved = len({part for host in hosts for part in host.moving_parts}) == PARTS
    findings = list(_findings(hosts, paces)) if has_moved else []
    lines = [*map(finding_text, findings)] or ["ddp: no rank holds the others up."]
    if not has_moved:
        lines = ["ddp: the job stood still for a part of the time. For a hang, leave out --sample."]
    lines += ["", *time_table(times), "Here, waiting includes all of backward and waits for a GPU."]
    if unseen := set(range(hosts[0].size)) - times.keys():
        lines.append(f"Not sampled: {name_ranks(unseen)}. For other hosts, use --job or go there.")
    try:
        for finding in findings:
            save_finding(finding, settings.run_dir, settings.share_evidence)
    except OSError as error:
        lines.append(f"The findings could not be saved in {settings.run_dir}: {error.strerror}.")
    print("\n".join(lines), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(encode(findings, indent=1))


def _findings(hosts: Sequence[SampledHost], paces: dict[int, Pace]) -> Iterator[Finding]:
    """Yield one for each reason. Stacks cannot tell what it is that all ranks wait for."""
    suspicion = suspect(list(paces.values()), len(paces), 0, PARTS)
    if not suspicion or suspicion.pattern is Pattern.ALL_WAIT:
        return
    # A suspect that waits much itself may be waiting for a rank on a host that was not sampled.
    if len(paces) < hosts[0].size and suspicion.usual[suspicion.ranks[0]].waited > suspicion.lost:
        return
    samples = [host.samples for host in hosts]
    while suspicion.ranks:
        first = paces[suspicion.ranks[0]]
        slowness = find_reason(suspicion, samples, first)
        if not slowness:
            return
        yield slow_finding(slowness, paces)
        rest = tuple(rank for rank in suspicion.ranks if rank not in slowness.ranks)
        suspicion = replace(suspicion, ranks=rest)
