"""Watches a job's ranks on this host, in rounds of a few seconds."""

import ctypes
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from ddp_watchdog.model.host_evidence import EvidenceRequest, HostEvidence
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.sources.stacks.ranks import FoundJob
from ddp_watchdog.sources.stacks.source import StackSource
from ddp_watchdog.sources.stacks.traffic import store_ports
from ddp_watchdog.system.host_facts import listed_variables
from ddp_watchdog.system.processes import Process

STILL_S = 4.0  # for how long nothing must move in the first round, and the length of the others
WAIT_S = 30.0  # by default, the longest pause that is not taken for a stall
LONGER_FOR_A_SLEEP = 1.5  # the wait grows by up to this factor, to see a sleep end
_AFTER_A_SLEEP_S = 1.0
_SETTLE_S = 1.5  # a job that has only just hung gets this long for its ranks to reach their calls
_BETWEEN_LOOKS_S = 0.35
_FEWEST_LOOKS = 3  # with no change, since it takes that many to measure the use of CPU


@dataclass(frozen=True)
class HostView:
    """What has been seen so far of one job's ranks on one host."""

    evidence: HostEvidence
    job_name: str = ""
    change: str = ""  # a sign of progress, in words
    running: tuple[int, ...] = ()  # the ranks that wanted a core at most looks
    unread: dict[int, str] = field(default_factory=dict)  # why a rank's stacks are missing
    cure: str = ""  # if they are missing for lack of permission or of a tool
    communicates: bool = True
    numbered_by_order: bool = False
    always_talks: bool = False  # its messages are no sign of progress
    spins_in_calls: bool = True  # so a rank that uses a core may only be waiting


def watch(job: FoundJob, wait_s: float) -> Iterator[list[HostView]]:
    """The views after each round, until a rank moves or none has for `wait_s`.

    Ranks in a container with a network of its own count as another host.
    """
    by_network: dict[str, dict[int, Process]] = defaultdict(dict)
    for number, process in sorted(job.ranks.items()):
        by_network[process.namespace("net")][number] = process
    # A pool of its own for each, since a thread stays in the namespaces that it has entered.
    pools = [ThreadPoolExecutor(1) for _ in by_network]
    hosts = [_watch_host(job, processes, wait_s) for processes in by_network.values()]
    views: dict[int, HostView] = {}
    while not any(view.change for view in views.values()):
        futures = [pool.submit(next, host, None) for pool, host in zip(pools, hosts, strict=True)]
        if not (news := {i: view for i, one in enumerate(futures) if (view := one.result())}):
            return
        views |= news
        yield list(views.values())


def _watch_host(
    job: FoundJob, processes: Mapping[int, Process], wait_s: float
) -> Iterator[HostView]:
    first = next(iter(processes.values()))
    sees_sockets = _enter(first, "net")
    _enter(first, "uts")
    source = StackSource(job, processes, socket.gethostname())
    collector = HostCollector(source)
    for moved in rounds(source, collector, wait_s):
        yield _view(job, list(processes.values()), source, collector, moved, sees_sockets)


def _view(
    job: FoundJob,
    processes: list[Process],
    source: StackSource,
    collector: HostCollector,
    moved: bool,
    sees_sockets: bool,
) -> HostView:
    # The last stacks may restart the collector's measurements.
    activity, changed_at = collector.evidence().activity, source.changed_at
    evidence = collector.evidence(EvidenceRequest(stacks=not moved))
    connections = evidence.network.connections if sees_sockets else None
    store = tuple(f":{port}" for process in processes for port in store_ports(process))
    if connections:
        connections = tuple(
            c for c in connections if not (c.local.endswith(store) or c.remote.endswith(store))
        )
    unread, silent_s = source.unread(), time.monotonic() - changed_at
    # The collector counts only a part of a slow look.
    if (ports_idle_s := evidence.network.ports_idle_s) is not None:
        ports_idle_s += silent_s - evidence.silent_s
    variables = listed_variables(processes[0].environment())
    return HostView(
        replace(
            evidence,
            silent_s=silent_s,
            activity=activity,
            network=replace(evidence.network, connections=connections, ports_idle_s=ports_idle_s),
            # The versions would be those of our packages, not of the job's.
            facts=replace(evidence.facts, versions={}, variables=variables),
        ),
        job.name,
        source.change if moved or source.changed_at != changed_at else "",
        tuple(source.running()),
        unread,
        _cure(" ".join(unread.values()).lower()),
        job.communicates,
        job.numbered_by_order,
        source.always_talks,
        source.spins_in_calls,
    )


def rounds(source: StackSource, collector: HostCollector, wait_s: float) -> Iterator[bool]:
    """After each round, whether the job has moved or ended. That also ends the watch."""
    clock = collector.clock
    moved = _first_round(source, collector)
    still_since = source.changed_at
    # Only the present sleeps count: a loop that sleeps again and again would never be blamed.
    sleeps_s = [] if moved else [left_s for left_s in source.sleeps_left_s() if left_s >= 1]
    wakings = (clock.monotonic() + left_s + _AFTER_A_SLEEP_S for left_s in sleeps_s)
    latest = still_since + wait_s * LONGER_FOR_A_SLEEP
    end = max([still_since + wait_s, *(waking for waking in wakings if waking <= latest)])
    looked_until = clock.monotonic()
    yield moved
    while not moved and looked_until < end:
        # To take the stacks for a short last round would cost more time than the round.
        until = clock.monotonic() + STILL_S
        until = until if until + STILL_S / 2 < end else end
        while not moved and looked_until < until:
            clock.sleep(_BETWEEN_LOOKS_S)
            collector.look()
            moved = source.changed_at != still_since or not collector.job.ranks
            looked_until = clock.monotonic()
        yield moved


def _first_round(source: StackSource, collector: HostCollector) -> bool:
    """Look until the job moves or ends, which gives True, or has been still for long enough."""
    clock = collector.clock
    started, looks, settled = clock.monotonic(), 0, False
    while True:
        changed_at, began = source.changed_at, clock.monotonic()
        collector.look()
        changed = source.changed_at != changed_at
        if (changed and settled) or not collector.job.ranks:
            return True
        looks = 1 if changed else looks + 1
        if clock.monotonic() - source.changed_at >= STILL_S and looks >= _FEWEST_LOOKS:
            return False
        # On a crowded host a look takes seconds. What the next one finds changed may have
        # happened at any time since this one began.
        settled = began - started > _SETTLE_S
        clock.sleep(_BETWEEN_LOOKS_S)


def _enter(process: Process, kind: str) -> bool:
    """Move this thread into the process's namespace. Only root may, if it is not our own."""
    if process.namespace(kind) == Process.of(os.getpid()).namespace(kind):
        return True
    with ignoring(OSError), open(f"/proc/{process.pid}/ns/{kind}", "rb") as namespace:
        return bool(ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0)
    return False


def _cure(reasons: str) -> str:
    if "permission" not in reasons and "not permitted" not in reasons:
        return "Install elfutils, whose eu-stack reads compiled frames." * ("elfutils" in reasons)
    scope = ""
    with ignoring(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as setting:
        scope = setting.read().strip()
    opening = "There is no permission to trace the ranks"
    if scope == "3":
        return (
            f"{opening}: kernel.yama.ptrace_scope is 3, which holds until the host restarts. "
            "Start the job under `ddp watch`, which needs none."
        )
    if scope in ("1", "2") and os.geteuid():
        return (
            f"{opening}: kernel.yama.ptrace_scope is {scope}. Run this command as root, or "
            "have root run `sysctl kernel.yama.ptrace_scope=0`. `ddp watch` needs neither."
        )
    return (
        f"{opening}. Run this command as root, and end any debugger that holds a rank. Start a "
        "container with `--cap-add SYS_PTRACE`. `ddp watch` needs none of this."
    )
