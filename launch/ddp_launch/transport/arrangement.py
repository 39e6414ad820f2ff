"""Settles a job's transport before MPI starts, and tells MPI."""

import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from ddp_launch.refusals import Refusal
from ddp_launch.transport import vendors
from ddp_launch.transport.rendezvous import TransportPlan, rendezvous, this_host
from ddp_launch.transport.selection import Decision, Host, decide, route_for
from ddp_launch.transport.vendors import VENDORS, Wiring, users_settings, variables_for, vendor_of
from ddp_watchdog.launch.launcher import Launch, detect_launch
from ddp_watchdog.launch.settings import Settings
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.route import Choice, Route
from ddp_watchdog.model.run_folder import job_folder_for
from ddp_watchdog.peers.relay import open_mailbox
from ddp_watchdog.system import adapters

_LET_HOSTS_READ_S = 1.0


@dataclass(frozen=True)
class Arrangement:
    """What the hosts have agreed, as it applies to this one."""

    run_dir: Path
    job_folder: Path
    wiring: Wiring
    warning: str = ""
    hosts: tuple[tuple[int, str], ...] = ()  # the first rank and the name of each, if they met


def unarranged(settings: Settings, launch: Launch | None = None) -> Arrangement:
    """Return the arrangement that leaves the transport to MPI."""
    launch = launch or detect_launch()
    run_dir = settings.run_dir.absolute()
    place = job_folder_for(run_dir, launch.attempt, settings.run_dir_named)
    return Arrangement(run_dir, place, Wiring(Route(hosts=0 if launch.spans_hosts else 1)))


def arrange(settings: Settings) -> Arrangement:
    """Agree on a transport with the other hosts. Raises `Refusal` if the choice cannot work."""
    launch = detect_launch()
    asked = settings.choice
    plain = unarranged(settings)
    if not launch.spans_hosts and asked == Choice("auto"):
        return plain
    run_dir = plain.run_dir
    place = plain.job_folder
    host = this_host()
    if launch.spans_hosts:
        folder = open_mailbox(place, settings.share_evidence)
        plan = rendezvous(folder, launch, host, str(run_dir), lambda hosts: decide(asked, hosts))
        if plan.refusal and launch.rank == 0:
            time.sleep(_LET_HOSTS_READ_S)
            folder.remove()
    else:
        plan = _plan_alone(asked, host)
    if plan.refusal:
        raise Refusal(plan.refusal)
    decision = plan.decision or _without_the_others(asked, host, run_dir)
    route = replace(
        route_for(decision.choice, host),
        hosts=len(plan.hosts),
        alternatives=decision.alternatives,
    )
    if decision.warning and launch.rank == 0:  # now, since MPI may never finish starting
        print(f"ddp: warning: {decision.warning}", file=sys.stderr, flush=True)
    insisted = asked.transport != "auto"
    fallback = route_for(Choice("tcp", decision.tcp_iface), host)
    return Arrangement(
        Path(plan.run_dir) if plan.run_dir and not settings.run_dir_named else run_dir,
        place,
        Wiring(route, insisted, settings.no_shm and insisted, fallback),
        decision.warning,
        plan.hosts,
    )


def _plan_alone(asked: Choice, host: Host) -> TransportPlan:
    try:
        return TransportPlan(decide(asked, [host]), hosts=((0, host.name),))
    except UsageError as error:
        return TransportPlan(refusal=str(error))


def _without_the_others(asked: Choice, host: Host, run_dir: Path) -> Decision:
    """Decide when the hosts did not meet: apply what the user asked, and leave the rest to MPI."""
    decide(asked, [host])  # raises if this host cannot do what was asked
    transport = asked.transport
    if transport == "auto":
        transport = "tcp" if asked.iface else ""
    outcome = "" if asked.iface else " MPI chooses its own interfaces, which may hang."
    return Decision(
        Choice(transport, asked.iface),
        alternatives=() if transport == "tcp" else (Choice("tcp"),),
        warning=f"the hosts did not all meet in the run folder {run_dir}: they do not see the "
        f"same one, or some started late.{outcome} Without a shared folder, a hang on another "
        "host is found late and blames nobody, and each host keeps a report of its own. Start the "
        "job with `ddp run` or `ddp watch`, which need none, or give a --run-dir that they share "
        "(as a variable, mpirun -x DDP_RUN_DIR). --iface names the network.",
    )


def apply(wiring: Wiring, library: str) -> Route:
    """Set the variables for the MPI library with that version text. Returns the route in force."""
    route = wiring.route
    vendor = vendor_of(library)
    if not route.transport:
        return route
    if not vendor:
        if wiring.insisted:
            raise Refusal(
                f"--transport is not known to work with {library.strip()[:40]!r}.\n"
                f"It does with {', '.join(v.name for v in VENDORS)}. Set your MPI's own variables."
            )
        return Route(hosts=route.hosts)
    variables, overruling = variables_for(vendor, wiring, users_settings(os.environ))
    if vendors.INCLUDE in variables and (excluded := vendors.sites_exclusion(os.environ)):
        tcp = wiring.fallback if wiring.fallback and route.transport == "ib" else route
        interfaces = adapters.read_interfaces()
        variables, sites = vendors.beside_exclusion(variables, excluded, tcp.devices[0], interfaces)
        overruling += sites
    os.environ.update(variables)
    if overruling:  # we no longer know what is used, and another choice would change nothing
        return Route(hosts=route.hosts, overruled_by=tuple(overruling))
    return route
