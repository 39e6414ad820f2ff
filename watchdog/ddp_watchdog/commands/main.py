"""The `ddp` command. It loads only the subcommand that is asked for."""

import argparse
import importlib
import importlib.util
import os
import sys

from ddp_watchdog import __version__
from ddp_watchdog.model.errors import UsageError

_WATCHDOG_COMMANDS = {
    "watch": "run any launch command under the watchdog",
    "report": "show why a job failed",
    "status": "show what each rank of a live job is doing",
    "attach": "show why a running job hangs, read-only",
}
# These are modules of `ddp.cli`, which only the full package has.
_OTHER_COMMANDS = {
    "doctor": "check whether a job will work here",
    "run": "launch a job, and restart it after a failure",
    "sbatch": "write or submit a SLURM batch script",
    "bench": "measure how fast this cluster is",
    "predict": "use a trained model on new samples",
}


def main() -> int:
    try:
        arguments = _parser(chosen=next(iter(sys.argv[1:]), "")).parse_args()
        status = int(arguments.run(arguments) or 0)
        print(end="", flush=True)
        return status
    except UsageError as error:
        print(f"ddp: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser(chosen: str) -> argparse.ArgumentParser:
    has_everything = bool(importlib.util.find_spec("ddp_launch"))
    if chosen in _OTHER_COMMANDS and not has_everything:
        raise UsageError(
            f"`ddp {chosen}` needs all of mpi-ddp, and only its watchdog is installed here: "
            "run `pip install .` in the project's folder."
        )
    description = "Finds out why a distributed job hangs or fails."
    if has_everything:
        description += " To train: mpirun -n 4 python -m ddp.train"
    parser = argparse.ArgumentParser(prog="ddp", description=description)
    parser.add_argument("--version", action="version", version=f"mpi-ddp {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    offered = _WATCHDOG_COMMANDS | (_OTHER_COMMANDS if has_everything else {})
    parsers = {name: commands.add_parser(name, help=text) for name, text in offered.items()}
    if chosen in _WATCHDOG_COMMANDS:
        _put_pythonpath_last()
        importlib.import_module(f"ddp_watchdog.commands.{chosen}").register(parsers[chosen])
    elif chosen in parsers:
        importlib.import_module(f"ddp.cli.{chosen}").register(parsers[chosen])
    return parser


def _put_pythonpath_last() -> None:
    """The user's PYTHONPATH is meant for the job, and may hold packages of another Python."""
    theirs = {os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)}
    sys.path.sort(key=theirs.__contains__)
