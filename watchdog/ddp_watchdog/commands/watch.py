"""`ddp watch`: run any launch command under the watchdog."""

import argparse
import os

from ddp_watchdog.launch.arguments import (
    add_notify_option,
    add_watch_options,
    command_after_options,
    find_program,
    whole,
)
from ddp_watchdog.launch.commands import Command, is_mpirun
from ddp_watchdog.launch.own_python import own_python_variables
from ddp_watchdog.launch.settings import WATCH, resolve_settings, take_notify_command
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.rank.tracing import tracer_variable
from ddp_watchdog.recorders.native.building import preload_variables
from ddp_watchdog.supervise.fallback.reasons import SITE_FOLDER
from ddp_watchdog.supervise.outcome import say
from ddp_watchdog.supervise.watching import Watch
from ddp_watchdog.system.files import nearest_existing


def register(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ddp watch [options] -- COMMAND"
    parser.allow_abbrev = False
    add_watch_options(parser.add_argument)
    parser.add_argument(
        "--max-restarts",
        type=whole(0),
        default=0,
        metavar="K",
        help="run the command again after a stall or a kill; it must resume by itself (0)",
    )
    add_notify_option(parser.add_argument)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="torchrun, mpirun, srun, ..."
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    words = command_after_options(arguments.command, "ddp watch", "torchrun train.py")
    find_program(words[0])
    settings = resolve_settings(arguments.run_dir, arguments.hang_timeout)
    run_dir = settings.run_dir.absolute()
    place = nearest_existing(run_dir)
    if not (place.is_dir() and os.access(place, os.W_OK)):
        raise UsageError(
            f"A report could not be saved in {run_dir}: {place} is no folder that you can write "
            "to.\nGive another --run-dir."
        )
    python_path = [
        SITE_FOLDER,
        os.getenv("PYTHONPATH"),
    ]
    variables = {
        WATCH: str(run_dir),
        "DDP_HANG_TIMEOUT": f"{settings.hang_timeout_s:.15g}",
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
    }
    variables |= own_python_variables()
    variables |= tracer_variable(os.getpid())  # this host's sentinels become our children
    if settings.run_dir_named:
        variables["DDP_RUN_DIR"] = str(run_dir)
    if os.path.basename(words[0]) != "torchrun":  # which starts no rank of MPI
        variables |= preload_variables(
            words[0], say if _may_use_mpi(words) else lambda warning: None
        )
    notify = take_notify_command(arguments.notify)
    return Watch(Command(words, variables), settings, arguments.max_restarts, notify).finish()


def _may_use_mpi(words: list[str]) -> bool:
    """Whether the user would miss the recorder for compiled code. It is preloaded either way."""
    names = [os.path.basename(word) for word in words]
    if any(is_mpirun(name) or name.startswith("--mpi") for name in names):
        return True
    in_python = any(name.startswith(("python", "torchrun", "accelerate")) for name in names)
    return "srun" in names and not in_python
