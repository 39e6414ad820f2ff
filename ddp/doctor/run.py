"""Runs the doctor on one rank. It makes no blocking MPI call, since the network may be broken."""

import json
import os
import shutil
from dataclasses import asdict, replace

from ddp.doctor.checks import ERROR, OK, WARNING, Finding, as_text, assess
from ddp.doctor.facts import RankFacts, gather_facts
from ddp.mpi_library import load_mpi, start_mpi
from ddp_launch.refusals import launcher_mismatch
from ddp_launch.run.command import search_path
from ddp_launch.startup import Startup
from ddp_launch.transport.arrangement import Arrangement, unarranged
from ddp_launch.transport.vendors import vendor_of
from ddp_watchdog.launch.commands import family_of
from ddp_watchdog.launch.launcher import Launch, detect_launch
from ddp_watchdog.launch.settings import Settings
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.route import Route
from ddp_watchdog.report.phrases import counted, name_ranks
from ddp_watchdog.report.text import printable
from ddp_watchdog.system.host_facts import mpi_name

FORMAT = 1
_DEADLINE_S = 15.0


def run_doctor(settings: Settings, as_json: bool) -> int:
    """Make every check, print the findings on rank 0, and return this rank's exit code."""
    launch = detect_launch()
    try:
        load_mpi()
    except UsageError as error:
        return _conclude(launch, [_from_error("MPI", error)], [], as_json)
    from mpi4py import MPI

    from ddp.doctor import gathering

    findings = []
    mpi = mpi_name(*MPI.get_vendor())
    # MPI_Init is the one call that can block, and the watchdog reports it if it does.
    settings = replace(settings, hang_timeout_s=_DEADLINE_S)
    route = Route()
    try:
        startup = Startup.begin(settings)
        startup.apply_transport(MPI.Get_library_version())
        route = startup.watchdog.identity.route
    except UsageError as error:
        findings.append(_from_error("transport", error))
        startup = Startup.current or Startup(settings, unarranged(settings))
    watchdog = startup.watchdog
    arrangement = startup.arrangement
    facts = gather_facts(launch.rank, launch.local_rank == 0, mpi, arrangement.run_dir)
    everyone = [facts]
    together = False  # whether MPI has started, with all the launcher's ranks in one world
    if not findings:
        start_mpi(startup)
        watchdog.journal.phase = "doctor", 0
        together = MPI.COMM_WORLD.size == launch.size
        findings += [_launcher(launch, mpi, together), _transport(route, arrangement)]
    watchdog.note_mpi(mpi, launch.rank, launch.size)
    if together and launch.size > 1:
        everyone = gathering.gather(MPI.COMM_WORLD, facts, arrangement)
    if together and (silent := set(range(launch.size)) - {rank.rank for rank in everyone}):
        message = f"nothing was heard from {name_ranks(silent)}"
        findings.append(Finding("links", ERROR, message, "Check the network, or give --iface."))
    hosts_share_folder = bool(arrangement.hosts) or not (launch.spans_hosts and together)
    findings += assess(everyone, route, str(arrangement.run_dir), hosts_share_folder)
    code = _conclude(launch, findings, everyone, as_json)
    if together and launch.size > 1:
        troubled = any(f.check == "links" and f.level == ERROR for f in findings)
        watchdog.close()
        if not gathering.agree_to_finalize(MPI.COMM_WORLD, troubled):
            os._exit(code or 1)  # MPI_Finalize could hang
    return code


def _from_error(check: str, error: UsageError) -> Finding:
    message, _, fix = str(error).partition("\n")
    return Finding(check, ERROR, message.rstrip("."), fix)


def _launcher(launch: Launch, mpi: str, together: bool) -> Finding:
    from mpi4py import MPI

    if not together:
        return _from_error("launcher", launcher_mismatch(launch, mpi))
    if launch.launcher:
        return Finding("launcher", OK, f"it started one world of {counted(launch.size, 'rank')}")
    path = shutil.which("mpirun", path=search_path())
    vendor = vendor_of(MPI.Get_library_version())
    if not path:
        return Finding("launcher", WARNING, "there is no mpirun on PATH", "Load the MPI module.")
    if vendor and family_of(path) != vendor.launcher:
        message = f"{path} does not belong to {mpi}: each rank would believe that it is alone"
        return Finding(
            "launcher", ERROR, message, "Put its own mpirun first on PATH, or use `ddp run`."
        )
    return Finding("launcher", OK, f"{path}. Run the doctor under it to check several hosts")


def _transport(route: Route, arrangement: Arrangement) -> Finding:
    if arrangement.warning and arrangement.hosts:
        fix = "Check that host's adapters, or choose with --transport and --iface."
        return Finding("transport", WARNING, arrangement.warning.rstrip("."), fix)
    return Finding("transport", OK, str(route) if route.networked else "shared memory, on one host")


def _conclude(
    launch: Launch, findings: list[Finding], ranks: list[RankFacts], as_json: bool
) -> int:
    """Print the findings on rank 0, and return the exit code."""
    failed = any(finding.level == ERROR for finding in findings)
    if launch.rank != 0:
        return 0  # rank 0 prints, and the launcher passes on its exit code
    record = {
        "format": FORMAT,
        "ok": not failed,
        "findings": list(map(asdict, findings)),
        "hosts": [asdict(rank.about_host) for rank in ranks if rank.about_host],
        "links": [asdict(link) for rank in ranks for link in rank.links],
    }
    print(json.dumps(record, indent=1) if as_json else printable(as_text(findings)), flush=True)
    return int(failed)
