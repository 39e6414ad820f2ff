"""Recognises launchers, and builds the command lines that `ddp watch` and `ddp run` both need."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.launch import slurm
from ddp_watchdog.launch.programs import output_of

# The options that tell a launcher how to reach a host, with the number of values that each takes.
_REACHING_OPTIONS = {
    **dict.fromkeys(["mca", "prtemca", "pmixmca"], 2),
    **dict.fromkeys(["prefix", "launch-agent", "iface", "localhost"], 1),
    **dict.fromkeys(["launcher", "launcher-exec", "bootstrap", "bootstrap-exec"], 1),
}
_NEEDED_TO_START = ("PATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class Launcher:
    """An mpirun, mpiexec or srun."""

    path: str
    family: str  # "openmpi", "hydra" or "srun"
    vendor: str = ""  # of the MPI library


@dataclass(frozen=True)
class Command:
    """A command line, with the variables to set for it."""

    arguments: list[str]
    variables: dict[str, str]

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, shlex.join(self.arguments)])


def is_mpirun(program: str) -> bool:
    return Path(program).name.startswith(("mpirun", "mpiexec", "prterun", "orterun"))


def family_of(path: str) -> str:
    """Ask a launcher which kind it is. Returns "" for one that we do not know."""
    if Path(path).name == "srun":
        return "srun"
    text = output_of([path, "--version"])
    if "Open MPI" in text or "OpenRTE" in text:
        return "openmpi"
    return "hydra" if "HYDRA" in text or "Intel(R) MPI" in text else ""


def on_one_host(
    launcher: Launcher | None, options: Sequence[str], host: str, program: Sequence[str]
) -> Command:
    """Build the command that runs a program once on that host, beside the job's ranks.

    `options` are those that the job's own launcher gets.
    """
    if not launcher or slurm.job_id():
        alone = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={host}"]
        return Command(["srun", "--overlap", "--mpi=none", *alone, *program], {})
    arguments = [launcher.path, "-n", "1"]
    if launcher.family == "openmpi":
        arguments += ["-H", f"{host}:1", "--bind-to", "none", *_forwarding(_NEEDED_TO_START)]
        if os.geteuid() == 0:
            arguments.append("--allow-run-as-root")
    else:
        arguments += ["-hosts", host]
    # Any other of the job's options might place several copies, or take their input and output.
    for at, option in enumerate(options):
        if option.startswith("-") and (count := _REACHING_OPTIONS.get(option.lstrip("-"))):
            arguments += options[at : at + 1 + count]
    return Command([*arguments, *program], {"I_MPI_PIN": "0"})


def with_forwarding(command: Command) -> Command:
    """Tell Open MPI's mpirun to take our variables to other hosts, as other launchers do."""
    program, *given = command.arguments
    if not (is_mpirun(program) and family_of(program) == "openmpi"):
        return command
    options = _forwarding((), command.variables)
    arguments = [program, *options]
    for word in given:
        # A colon begins another program, with options of its own.
        arguments += [word, *options] if word == ":" else [word]
    return Command(arguments, command.variables)


def _forwarding(inherited: Sequence[str], added: Iterable[str] = ()) -> list[str]:
    """Return Open MPI's options that pass on those variables, and all of ours that are set."""
    names = {name for name in os.environ if name in inherited or name.startswith("DDP_")}
    return [word for name in sorted({*names, *added}) for word in ("-x", name)]
