"""Before MPI starts, the hosts leave cards in the job's folder, and rank 0 answers with a plan."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from ddp_launch.launcher import Launch
from ddp_launch.transport.selection import Decision, Host
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.system import adapters

DEADLINE_S = 15.0
_CARDS, _PLAN = "cards", "plan"


@dataclass(frozen=True)
class Card:
    host: Host
    first_rank: int
    ranks: int
    job: str  # tells this launch from an earlier one that had the same name


@dataclass(frozen=True)
class Plan:
    """With neither a decision nor a refusal, the hosts did not all meet in time."""

    decision: Decision | None = None
    refusal: str = ""
    run_dir: str = ""
    hosts: tuple[tuple[int, str], ...] = ()  # the first rank and the name of each
    jobs: tuple[str, ...] = ()


def this_host() -> Host:
    interfaces, ports = adapters.read_interfaces(), adapters.read_ports()
    return Host(socket.gethostname(), tuple(interfaces), tuple(ports), adapters.has_slingshot())


def meet(
    folder: JobFolder,
    launch: Launch,
    host: Host,
    run_dir: str,
    decide: Callable[[list[Host]], Decision],
) -> Plan:
    """Whoever writes the plan first settles it for all, even if that is to give up."""
    started, deadline_s = time.monotonic(), DEADLINE_S + folder.lag_s
    card, name = Card(host, launch.rank, launch.local_size, launch.job), str(launch.rank)
    if launch.rank == 0 and name in folder.names(_CARDS):
        folder.remove()
    cards: dict[str, Card] = {}
    while (waited_s := time.monotonic() - started) < deadline_s:
        present = folder.names(_CARDS) if launch.local_rank == 0 else [name]
        if name not in present and not folder.write(_CARDS, name, card):
            break
        if plan := _current_plan(folder, launch):
            return plan
        if launch.rank == 0:
            unread = (other for other in present if other not in cards)
            cards |= {other: c for other in unread if (c := folder.read(_CARDS, other, Card))}
            if sum(seen.ranks for seen in cards.values()) >= launch.size:
                return _settle(folder, _plan(list(cards.values()), run_dir, decide))
        time.sleep(min(0.02 + waited_s / 10, 0.5))
    return _settle(folder, Plan())


def _plan(cards: list[Card], run_dir: str, decide: Callable[[list[Host]], Decision]) -> Plan:
    cards.sort(key=lambda card: card.first_rank)
    firsts, jobs = tuple((c.first_rank, c.host.name) for c in cards), tuple(c.job for c in cards)
    try:
        return Plan(decide([card.host for card in cards]), "", run_dir, firsts, jobs)
    except UsageError as error:
        return Plan(None, str(error), run_dir, firsts, jobs)


def _settle(folder: JobFolder, plan: Plan) -> Plan:
    if folder.claim(_PLAN, _PLAN, plan):
        return plan
    return folder.read(_PLAN, _PLAN, Plan) or Plan()


def _current_plan(folder: JobFolder, launch: Launch) -> Plan | None:
    plan = folder.read(_PLAN, _PLAN, Plan) if folder.names(_PLAN) else None
    stale = plan and plan.jobs and launch.local_rank == 0 and launch.job not in plan.jobs
    return None if stale else plan
