"""Watches a job's ranks on this host, in rounds of a few seconds."""

import ctypes
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ddp_watchdog.model.host_evidence import EvidenceRequest
from ddp_watchdog.model.host_view import STILL_S, HostView
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.network import Connection
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.sources.stacks.ranks import FoundJob, has_joined
from ddp_watchdog.sources.stacks.source import StackSource
from ddp_watchdog.sources.stacks.traffic import store_ports
from ddp_watchdog.system.host_facts import listed_variables
from ddp_watchdog.system.processes import Process

WAIT_S = 30.0  # by default, the longest pause that is not taken for a stall
LONGER_FOR_A_SLEEP = 1.5  # the wait grows by up to this factor, to see a sleep end
_AFTER_A_SLEEP_S = 1.0
_SETTLE_S = 1.5  # a job that has only just hung gets this long for its ranks to reach their calls
_BETWEEN_LOOKS_S = 0.35
_FEWEST_LOOKS = 3  # with no change, since it takes that many to measure the use of CPU


def watch(job: FoundJob, wait_s: float, hang_timeout_s: float = 0.0) -> Iterator[list[HostView]]:
    """Yield what has been seen after each round, until a rank moves or none has for `wait_s`.

    A rank's use of CPU is averaged over `hang_timeout_s`, if that is given. Ranks in a container
    with a network of its own count as another host, and get a view of their own.
    """
    by_network: dict[str, dict[int, Process]] = defaultdict(dict)
    for number, process in sorted(job.ranks.items()):
        by_network[process.namespace("net")][number] = process
    parts = [replace(job, ranks=ranks) for ranks in by_network.values()]
    hosts = [_watch_host(part, wait_s, hang_timeout_s) for part in parts]
    # Each gets a thread of its own, since a thread stays in the namespaces that it has entered.
    pools = [ThreadPoolExecutor(1) for _ in hosts]
    views: dict[int, HostView] = {}
    while not any(view.change for view in views.values()):
        futures = [pool.submit(next, host, None) for pool, host in zip(pools, hosts, strict=True)]
        news = {index: view for index, future in enumerate(futures) if (view := future.result())}
        if not news:
            return
        views |= news
        yield list(views.values())


def _watch_host(job: FoundJob, wait_s: float, hang_timeout_s: float) -> Iterator[HostView]:
    first = next(iter(job.ranks.values()))
    sees_sockets = _enter(first, "net")
    _enter(first, "uts")
    source = StackSource(job, socket.gethostname(), hang_timeout_s)
    collector = HostCollector(source)
    for moved in rounds(source, collector, wait_s):
        yield _view(job, source, collector, moved=moved, sees_sockets=sees_sockets)


def _view(
    job: FoundJob, source: StackSource, collector: HostCollector, *, moved: bool, sees_sockets: bool
) -> HostView:
    # These are read first, since taking the stacks may restart the collector's measurements.
    activity = collector.evidence().activity
    changed_at = source.changed_at
    evidence = collector.evidence(EvidenceRequest(stacks=not moved))
    silent_s = time.monotonic() - changed_at
    connections = evidence.network.connections if sees_sockets else None
    ports_idle_s = evidence.network.ports_idle_s
    if ports_idle_s is not None:  # the collector counts only a part of a slow look
        ports_idle_s += silent_s - evidence.silent_s
    network = replace(
        evidence.network,
        connections=connections and apart_from_the_store(connections, job),
        ports_idle_s=ports_idle_s,
    )
    variables = listed_variables(job.ranks[min(job.ranks)].environment())
    facts = replace(evidence.facts, variables=variables)
    unread = source.unread()
    ops = {call.op for rank in evidence.job.ranks.values() for call in rank.waits}
    has_connected = any(map(has_joined, job.ranks.values()))
    return HostView(
        replace(evidence, silent_s=silent_s, activity=activity, network=network, facts=facts),
        job_name=job.name,
        change=source.change if moved or source.changed_at != changed_at else "",
        running=tuple(source.running()),
        unread=unread,
        cure=_cure(" ".join(unread.values()).lower()),
        communicates=job.communicates,
        has_joined=bool(ops - {"init"}) or ("init" not in ops and has_connected),
        numbered_by_order=job.numbered_by_order,
        always_talks=source.always_talks,
        spins_in_calls=source.spins_in_calls,
        counted_s=evidence.silent_s,
    )


def apart_from_the_store(
    connections: Iterable[Connection], job: FoundJob
) -> tuple[Connection, ...]:
    store = tuple(f":{port}" for process in job.ranks.values() for port in store_ports(process))
    return tuple(
        c for c in connections if not (c.local.endswith(store) or c.remote.endswith(store))
    )


def rounds(source: StackSource, collector: HostCollector, wait_s: float) -> Iterator[bool]:
    """Look at the job in rounds, and yield after each whether it has moved or ended.

    The rounds stop once it has, or once it has been still for `wait_s`.
    """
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
    started = clock.monotonic()
    looks = 0  # since the latest change
    settled = False
    while True:
        changed_at = source.changed_at
        began = clock.monotonic()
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
    """Say what would make the ranks' stacks readable, given the reasons why they are not."""
    if "permission" not in reasons and "not permitted" not in reasons:
        if "elfutils" in reasons:
            return "Install elfutils, whose eu-stack reads compiled frames."
        return ""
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
