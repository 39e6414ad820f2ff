"""Puts a slow job's finding into words."""

from collections.abc import Mapping

from ddp_watchdog.diagnosis.running.reasons import Slowness
from ddp_watchdog.diagnosis.running.slowness import Pattern
from ddp_watchdog.model.finding import Finding, Trouble, Why
from ddp_watchdog.model.frames import line_text, place_text
from ddp_watchdog.model.trends import Pace
from ddp_watchdog.report.phrases import (
    duration_text,
    name_hosts,
    name_ranks,
    rank_ranges,
    size_text,
)
from ddp_watchdog.report.symbols import named_frame

_DOING = {
    Why.INPUT: "reading its input",
    Why.GC: "collecting garbage",
    Why.CPU: "waiting for a core",
    Why.GPU: "running kernels on its GPU",
}
_NOTABLE = 0.1
_LONG_ROUND_TRIP_S = 1e-3


def slow_finding(slowness: Slowness, paces: Mapping[int, Pace]) -> Finding:
    """`paces` has those of all the ranks."""
    where = slowness.where and named_frame(slowness.where)
    place = f"at {place_text(where)}" if where else ""
    if where and slowness.profile.are_calls:
        place = f"before its call {place}"
    first = paces[slowness.ranks[0] if slowness.ranks else min(paces)]
    hosts = name_hosts(paces[rank].host for rank in sorted(slowness.ranks))
    return Finding(
        kind=Trouble.SLOW,
        ranks=tuple(sorted(slowness.ranks)),
        why=slowness.why,
        share=round(slowness.lost, 2),
        step=first.step,
        where=where,
        summary=" ".join(filter(None, _sentences(slowness, hosts, place))),
        advice=tuple(_advice(slowness, first.host, line_text(where) if where else "")),
    )


def _sentences(slowness: Slowness, hosts: str, place: str) -> list[str]:
    ranks = name_ranks(slowness.ranks)
    cost = f"the job {slowness.lost:.0%} of its time"
    doing = ", ".join(filter(None, [place, _DOING.get(slowness.why)]))
    if slowness.link:
        sender, receiver, link = slowness.link
        trip = f", and a round trip takes {duration_text(link.round_trip_s)}"
        return [
            f"the network is slow, and costs {cost}, while no rank is late.",
            f"Data from {sender} to {receiver} is on its way for {link.in_transit:.0%} of the "
            f"time, at {size_text(link.bytes_per_s)}/s"
            f"{trip if link.round_trip_s >= _LONG_ROUND_TRIP_S else ''}.",
        ]
    if slowness.pattern is Pattern.ALL_READ:
        return [
            f"every rank waits for its input, which costs {cost}.",
            f"The time goes {place.replace('at', 'to', 1)}." if place else "",
        ]
    if slowness.pattern is Pattern.ALL_QUEUE:
        return [f"every rank waits for a core, which costs {cost}.", _core_sentence(slowness)]
    if slowness.pattern is Pattern.ALL_WAIT:
        return [
            f"{ranks} are slow in turns, and cost {cost}.",
            f"Each spends its extra time {doing}." if doing else "",
        ]
    extra = duration_text(round(slowness.lost * (slowness.step_s or 1.0), 4))
    longer = f"spends {extra} {'a step' if slowness.step_s else 'a second'} longer than the others"
    if len(slowness.ranks) == 1:
        opening, subject = f"{ranks} on {hosts} is slow, and costs {cost}.", "It"
    else:
        opening = f"{ranks} on {hosts} are slow, and cost {cost}."
        subject = f"Rank {slowness.ranks[0]}"
    return [
        opening,
        f"{subject} {longer} {doing or 'between its calls'}.",
        _core_sentence(slowness),
    ]


def _core_sentence(slowness: Slowness) -> str:
    profile = slowness.profile
    if slowness.why is not Why.CPU or not profile.cores:
        return ""
    if profile.throttled >= _NOTABLE:
        return f"Its cgroup has used up its quota of CPU for {profile.throttled:.0%} of the time."
    cores = f"core{'s' if len(profile.cores) > 1 else ''} {rank_ranges(profile.cores)}"
    sentence = f"Rank {slowness.ranks[0]} may run on {cores}"
    if other := profile.contender:
        sentence += f", where {other.name} (pid {other.pid}) uses {other.cores_used:.0%} of a core"
    return f"{sentence}."


def _advice(slowness: Slowness, host: str, line: str) -> list[str]:
    if slowness.link:
        sender, receiver, _ = slowness.link
        return [
            f"Check the link from {sender} to {receiver}, and that the job uses the fastest "
            "interface. `ddp doctor` measures each pair of hosts.",
            "If the network is as fast as it gets, send less: accumulate or compress gradients.",
        ]
    if slowness.why is Why.INPUT:
        more = "more workers" if slowness.profile.worker_lines else "workers, with num_workers"
        advice = [f"Give the loader {more}, or make {line or 'the reading of a sample'} faster."]
        if slowness.pattern is Pattern.SOME_RANKS:
            advice.append(f"Check the storage that {host} reads, and the size of its samples.")
        return advice
    if slowness.why is Why.GC:
        return [
            "Call gc.freeze() once the data and the model are loaded. Or turn the collector off, "
            "and call gc.collect() on all ranks at the same step."
        ]
    if slowness.why is Why.CPU:
        if slowness.profile.throttled >= _NOTABLE:
            return ["Raise the container's limit of CPU, or use fewer threads and workers."]
        return [
            f"Give each rank on {host} cores of its own, with enough for its threads and workers: "
            "see the launcher's binding, and SLURM's --cpus-per-task."
        ]
    if slowness.why is Why.GPU:
        return [
            f"Check that GPU on {host} for a lowered clock and for other processes.",
            "If it is sound, see whether the rank gets larger batches, or runs kernels of its own.",
        ]
    if slowness.profile.are_calls or not line:
        return ["Divide the work evenly between the ranks."]
    if slowness.pattern is Pattern.ALL_WAIT:
        return [f"Have all ranks run {line} at the same step, or give it equal work on each."]
    return [f"Run {line} less often, move it to another process, or divide it between the ranks."]
