"""`ddp sbatch`: write a batch script, and print or submit it."""

import argparse
import shutil
import subprocess

from ddp_launch.allocation import HETEROGENEOUS
from ddp_launch.arguments import add_job_options
from ddp_launch.run.batch_script import (
    Directive,
    batch_script,
    begins_a_component,
    parse_directive,
    warning_seconds,
    with_a_task_for_each_gpu,
)
from ddp_launch.run.command import search_path
from ddp_watchdog.launch.arguments import add_notify_option, command_after_options, whole
from ddp_watchdog.launch.settings import resolve_settings
from ddp_watchdog.model.errors import UsageError

# Passed on to `ddp run` as they are.
_FOR_RUN = (
    "max_restarts",
    "min_ranks",
    "notify",
    "launcher",
    "run_dir",
    "hang_timeout",
    "transport",
    "iface",
    "data_path",
)


def register(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ddp sbatch [options] -- COMMAND"
    parser.allow_abbrev = False
    add = parser.add_argument
    add("-N", "--nodes", type=whole(1), metavar="N")
    add("-n", "--tasks", "--ntasks", type=whole(1), metavar="N", help="ranks in all")
    add("--tasks-per-node", "--ntasks-per-node", type=whole(1), metavar="N")
    add("-c", "--cpus", "--cpus-per-task", type=whole(1), metavar="N", help="for each rank")
    add("--gpus", "--gpus-per-node", metavar="[TYPE:]N", help="for each node")
    add("-t", "--time", metavar="LIMIT", help="as for sbatch; the job requeues itself before it")
    add("-p", "--partition")
    add("-J", "--name", "--job-name", default="ddp")
    add("--spare-nodes", type=whole(0), default=0, metavar="N", help="to replace ones that fail")
    add("--directive", action="append", default=[], metavar="NAME[=VALUE]", help="any of sbatch's")
    add(
        "--setup", action="append", default=[], metavar="LINE", help="such as 'module load openmpi'"
    )
    add("--max-restarts", type=whole(0), default=2, metavar="K", help="within one allocation (2)")
    add("--min-ranks", type=whole(1), metavar="N", help="go on with fewer if a node is lost")
    add("--launcher", metavar="PROGRAM", help="srun, mpirun or a path")
    add("--submit", action="store_true", help="give the script to sbatch, instead of printing it")
    add_notify_option(add)
    add_job_options(add)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each rank runs")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    program = command_after_options(arguments.command, "ddp sbatch -N 2 -t 60")
    if program[0] == ":" or any(map(begins_a_component, arguments.directive)):
        raise UsageError(HETEROGENEOUS)
    resolve_settings(transport=arguments.transport, iface=arguments.iface)  # for its refusals
    command = [shutil.which("ddp", path=search_path()) or "ddp", "run", "--requeue"]
    for name in _FOR_RUN:
        if (value := getattr(arguments, name)) is not None:
            command.append(f"--{name.replace('_', '-')}={value}")
    if arguments.no_shm:
        command.append("--no-shm")
    if arguments.spare_nodes:
        if not arguments.nodes or arguments.tasks:
            raise UsageError("--spare-nodes needs whole nodes.\nGive --nodes, and not --tasks.")
        command.append(f"--spare-nodes={arguments.spare_nodes}")
    script = batch_script(_directives(arguments), arguments.setup, [*command, "--", *program])
    if not arguments.submit:
        print(script, end="")
        return 0
    if not shutil.which("sbatch"):
        raise UsageError("There is no sbatch on PATH.\nSubmit from a login node, or drop --submit.")
    text = script.encode(errors="surrogateescape")
    return subprocess.run(["sbatch"], input=text, check=False).returncode


def _directives(arguments: argparse.Namespace) -> list[Directive]:
    values = {
        "--job-name": arguments.name,
        "--partition": arguments.partition,
        "--nodes": arguments.nodes and arguments.nodes + arguments.spare_nodes,
        "--ntasks": arguments.tasks,
        "--ntasks-per-node": arguments.tasks_per_node,
        "--cpus-per-task": arguments.cpus,
        "--gpus-per-node": arguments.gpus,
        "--time": arguments.time,
        "--signal": f"B:USR1@{warning_seconds(arguments.time)}",
        "--open-mode": "append",  # or a requeued job would truncate its output
    }
    ours: list[Directive] = [(name, str(v)) for name, v in values.items() if v is not None]
    if arguments.spare_nodes or arguments.min_ranks:  # or SLURM ends a job whose node fails
        ours.append(("--no-kill", None))
    # The user's come last, since sbatch takes the last of two.
    theirs = map(parse_directive, arguments.directive)
    return with_a_task_for_each_gpu([*ours, ("--requeue", None), *theirs])
