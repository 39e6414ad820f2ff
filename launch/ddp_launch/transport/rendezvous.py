"""Before MPI starts, each host describes itself in the mailbox, and rank 0 answers with a plan."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from ddp_launch.transport.selection import Decision, Host
from ddp_watchdog.launch.launcher import Launch
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.peers.mailbox import Mailbox
from ddp_watchdog.system import adapters

DEADLINE_S = 15.0
_MOST_EXTRA_S = 45.0
_HOSTS = "rendezvous"
_PLAN = "plan"


@dataclass(frozen=True)
class HostInfo:
    """What the first rank of a host says about it, before MPI starts."""

    host: Host
    first_rank: int
    ranks: int
    job: str  # tells this launch from an earlier one that had the same name


@dataclass(frozen=True)
class TransportPlan:
    """Rank 0's answer to all hosts. With no decision and no refusal, they did not meet in time."""

    decision: Decision | None = None
    refusal: str = ""
    run_dir: str = ""
    hosts: tuple[tuple[int, str], ...] = ()  # the first rank and the name of each
    jobs: tuple[str, ...] = ()


def this_host() -> Host:
    interfaces = adapters.read_interfaces()
    ports = adapters.read_ports()
    return Host(socket.gethostname(), tuple(interfaces), tuple(ports), adapters.has_slingshot())


def rendezvous(
    mailbox: Mailbox,
    launch: Launch,
    host: Host,
    run_dir: str,
    decide: Callable[[list[Host]], Decision],
) -> TransportPlan:
    """Meet the other hosts, and return the plan.

    The first plan that is written holds for all, even an empty one from a host that gave up.
    """
    # Where imports are slow, as on a crowded host or file server, hosts also arrive far apart.
    start_up_s = time.time() - psutil.Process().create_time()
    deadline_s = DEADLINE_S + min(max(start_up_s, 0.0), _MOST_EXTRA_S) + mailbox.lag_s
    started = time.monotonic()
    info = HostInfo(host, launch.rank, launch.local_size, launch.job)
    name = str(launch.rank)
    if launch.rank == 0 and name in mailbox.names(_HOSTS):
        mailbox.remove()
    hosts: dict[str, HostInfo] = {}
    while (waited_s := time.monotonic() - started) < deadline_s:
        present = mailbox.names(_HOSTS) if launch.local_rank == 0 else [name]
        if name not in present and not mailbox.write(_HOSTS, name, info):
            break
        if plan := _current_plan(mailbox, launch):
            return plan
        if launch.rank == 0:
            unread = (other for other in present if other not in hosts)
            hosts |= {other: c for other in unread if (c := mailbox.read(_HOSTS, other, HostInfo))}
            if sum(seen.ranks for seen in hosts.values()) >= launch.size:
                return _settle(mailbox, _plan(list(hosts.values()), run_dir, decide))
        time.sleep(min(0.02 + waited_s / 10, 0.5))
    return _settle(mailbox, TransportPlan())


def _plan(
    hosts: list[HostInfo], run_dir: str, decide: Callable[[list[Host]], Decision]
) -> TransportPlan:
    hosts.sort(key=lambda info: info.first_rank)
    firsts = tuple((c.first_rank, c.host.name) for c in hosts)
    jobs = tuple(c.job for c in hosts)
    try:
        return TransportPlan(decide([info.host for info in hosts]), "", run_dir, firsts, jobs)
    except UsageError as error:
        return TransportPlan(None, str(error), run_dir, firsts, jobs)


def _settle(mailbox: Mailbox, plan: TransportPlan) -> TransportPlan:
    if mailbox.claim(_PLAN, _PLAN, plan):
        return plan
    return mailbox.read(_PLAN, _PLAN, TransportPlan) or TransportPlan()


def _current_plan(mailbox: Mailbox, launch: Launch) -> TransportPlan | None:
    plan = mailbox.read(_PLAN, _PLAN, TransportPlan) if mailbox.names(_PLAN) else None
    stale = plan and plan.jobs and launch.local_rank == 0 and launch.job not in plan.jobs
    return None if stale else plan
