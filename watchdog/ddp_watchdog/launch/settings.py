"""The settings that every entry point takes from its flags or from DDP_* variables."""

import ipaddress
import math
import os
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.route import Choice

DEFAULT_HANG_TIMEOUT_S = 300.0
# After a cut of up to 6 s, TCP's retries get through within this time.
_HOST_TIMEOUT_S = 12.0
TRANSPORTS = ("auto", "tcp", "ib")
DATA_PATHS = ("auto", "mpi", "nccl", "gloo")
# What `ddp run` and `ddp watch` tell the ranks of each attempt.
REROUTE = "DDP_REROUTE"
# Set by `ddp run` when the same ranks lie otherwise on hosts than before: how many each host had.
FIRST_PLACEMENT = "DDP_FIRST_PLACEMENT"
RESTARTS = "DDP_RESTART_COUNT"
RUN_ID = "DDP_RUN_ID"  # set by `ddp run` alone
WATCH = "DDP_WATCH"  # set by `ddp watch`, to the run folder in which it will look for a report
# Equals DDP_RUN_DIR if we made that folder up for this launch, and the user did not choose it.
ONE_OFF_RUN_DIR = "DDP_ONE_OFF_RUN_DIR"
WATCHED_PID = "DDP_WATCHED_PID"  # set by a rank of torch.distributed, so its children are no ranks
RANK_PID = "DDP_RANK_PID"  # set by a rank that has started MPI, for the same purpose
BACKUP = "DDP_BACKUP"
BACKUPS = ("auto", "every-step", "off")
# The names of processes that have a rank's variables, but are not ranks.
HELPER_NAME = "ddp-helper"
STANDBY_NAME = "ddp-standby"
STANDBY_ROLE = "DDP_STANDBY_ROLE"  # in a job with a standby: "live", "waiting" or "probe"
_RESTART_COUNTS = (RESTARTS, "SLURM_RESTART_COUNT")
_YES = ("1", "true", "yes", "on")
_NO = ("", "0", "false", "no", "off")


def _fresh_run_dir() -> Path:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    return Path(os.environ.get(WATCH) or Path("runs", name))


@dataclass(frozen=True)
class Settings:
    """The settings of one job, with flags and variables resolved."""

    run_dir: Path = field(default_factory=_fresh_run_dir)
    hang_timeout_s: float = DEFAULT_HANG_TIMEOUT_S
    start_timeout_s: float = 0.0
    no_shm: bool = False
    share_evidence: bool = False
    check_replicas: bool = True
    run_dir_named: bool = False
    choice: Choice = field(default_factory=lambda: Choice("auto"))
    data_path: str = "auto"


def resolve_settings(
    run_dir: str | None = None,
    hang_timeout_s: float | None = None,
    no_shm: bool = False,
    transport: str | None = None,
    iface: str | None = None,
    data_path: str | None = None,
) -> Settings:
    """Combine the flags with the DDP_* variables. A flag overrides its variable."""
    run_dir = run_dir or os.environ.get("DDP_RUN_DIR")
    if hang_timeout_s is None:
        hang_timeout_s = _seconds(
            "DDP_HANG_TIMEOUT", DEFAULT_HANG_TIMEOUT_S, "to warn without ending the job"
        )
    return Settings(
        run_dir=Path(os.path.expanduser(run_dir)) if run_dir else _fresh_run_dir(),
        hang_timeout_s=hang_timeout_s,
        start_timeout_s=_seconds("DDP_START_TIMEOUT", 0.0, "to start under the hang timeout"),
        no_shm=no_shm or switch("DDP_NO_SHM"),
        share_evidence=switch("DDP_SHARE_EVIDENCE"),
        check_replicas=checks_replicas(),
        run_dir_named=bool(run_dir),
        choice=_choice(transport, iface),
        data_path=data_path_named(data_path),
    )


def is_run_dir_chosen() -> bool:
    """Whether the user has set DDP_RUN_DIR, so that a later launch will have the same."""
    return os.environ.get("DDP_RUN_DIR", "") not in ("", os.environ.get(ONE_OFF_RUN_DIR))


def data_path_named(argument: str | None) -> str:
    text = str(argument or os.environ.get("DDP_DATA_PATH", "")).strip().lower() or "auto"
    if text not in DATA_PATHS:
        source = "data_path" if argument else "DDP_DATA_PATH"
        raise UsageError(f"{source} is {text!r}.\nSet it to auto, mpi, nccl or gloo.")
    return text


def is_restart() -> bool:
    """Whether `ddp run`, `ddp watch` or SLURM has started this job again."""
    return any(os.environ.get(name, "0") not in ("", "0") for name in _RESTART_COUNTS)


def take_notify_command(flag: str | None) -> str:
    """Return the command for events. The job does not inherit it, since it may hold a secret."""
    inherited = os.environ.pop("DDP_NOTIFY", "")
    return (inherited if flag is None else flag).strip()


def host_timeout_s() -> float:
    """After how long a silence `ddp run` gives a host up. 0 leaves that to the hang timeout."""
    return _seconds("DDP_HOST_TIMEOUT", _HOST_TIMEOUT_S, "to wait for the hang timeout")


def backup_mode() -> str:
    """How often a job under `ddp run` copies its state to memory."""
    text = os.environ.get(BACKUP, "").strip().lower() or "auto"
    if text in _NO:
        return "off"
    if text in _YES:
        return "auto"
    if text not in BACKUPS:
        raise UsageError(f"{BACKUP} is {text!r}.\nSet it to auto, every-step or off.")
    return text


def _choice(transport: str | None, iface: str | None) -> Choice:
    # After a transport has failed, `ddp run` must be able to overrule a flag in the command.
    if reroute := os.environ.get(REROUTE):
        transport, _, iface = reroute.partition(":")
    else:
        transport = transport or os.environ.get("DDP_TRANSPORT", "").strip().lower() or "auto"
        iface = (iface or os.environ.get("DDP_IFACE", "")).strip()
    if transport not in TRANSPORTS:
        raise UsageError(f"DDP_TRANSPORT is {transport!r}.\nSet it to auto, tcp or ib.")
    if "/" in iface or iface.count(".") == 3:
        try:
            subnet = ipaddress.IPv4Network(iface, strict=False) if "/" in iface else None
        except ValueError:
            subnet = None
        if not subnet:
            raise UsageError(
                f"--iface or DDP_IFACE is {iface!r}, which is not an IPv4 subnet.\n"
                "Give a name such as eth0, or a subnet such as 10.1.0.0/16."
            )
        iface = str(subnet)
    return Choice(transport, iface)


def _seconds(name: str, default: float, meaning_of_zero: str) -> float:
    text = os.environ.get(name, "").strip()
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UsageError(
            f"{name} is {text!r}, which is not a number of seconds.\n"
            f"Set it to a number such as 300, or to 0 {meaning_of_zero}."
        )
    return seconds


def checks_replicas() -> bool:
    return switch("DDP_CHECK_REPLICAS", default="1")


def switch(name: str, default: str = "") -> bool:
    """Read a variable that is on or off."""
    text = os.environ.get(name) or default
    if text.strip().lower() not in _YES + _NO:
        raise UsageError(f"{name} is {text!r}.\nSet it to 1 or 0.")
    return text.strip().lower() in _YES
