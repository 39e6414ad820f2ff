"""`ddp run`: launch a job, and restart it after a failure."""

import argparse
import os
import re
from pathlib import Path

from ddp_launch.allocation import plan_ranks
from ddp_launch.arguments import add_job_options
from ddp_launch.run.attempts import Run
from ddp_launch.run.command import BINDINGS, Layout, find_launcher, search_path
from ddp_launch.run.job import JobSpec
from ddp_watchdog.launch import slurm
from ddp_watchdog.launch.arguments import (
    add_notify_option,
    command_after_options,
    find_program,
    whole,
)
from ddp_watchdog.launch.hosts import Slots, parse_hosts, read_hostfile
from ddp_watchdog.launch.settings import (
    BACKUP,
    BACKUPS,
    ONE_OFF_RUN_DIR,
    backup_mode,
    host_timeout_s,
    is_run_dir_chosen,
    resolve_settings,
    switch,
    take_notify_command,
)
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted
from ddp_watchdog.supervise.outcome import say


def register(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ddp run -n N [options] -- COMMAND"
    parser.allow_abbrev = False
    add = parser.add_argument
    add("-n", type=whole(1), dest="ranks", metavar="N", help="the number of ranks (SLURM's tasks)")
    hosts = parser.add_mutually_exclusive_group().add_argument
    hosts("-H", "--hosts", metavar="HOST[:RANKS],...", help="(this one, or SLURM's allocation)")
    hosts("--hostfile", type=Path, metavar="FILE", help="one host a line")
    add("--ranks-per-host", type=whole(1), metavar="N", help="(as even as can be)")
    add(
        "--bind",
        choices=BINDINGS,
        default="auto",
        help="auto: by socket, if ranks share them evenly",
    )
    add("--threads", type=whole(1), metavar="N", help="for each rank (its share of its cores)")
    add("-x", action="append", default=[], metavar="NAME[=VALUE]", help="pass on this variable too")
    add("--launcher", metavar="PROGRAM", help="mpirun, srun or a path (the MPI library's own)")
    add("--launcher-arg", action="append", default=[], metavar="ARG", help="as --launcher-arg=-v")
    add("--max-restarts", type=whole(0), metavar="K", help="(0, or one for each rank to spare)")
    add("--min-ranks", type=whole(1), metavar="N", help="go on with fewer if a host is lost")
    add("--backup", choices=BACKUPS, help="keep the latest step in memory (DDP_BACKUP, or auto)")
    add("--no-standby", action="store_true", help="start each restart cold (DDP_STANDBY=0)")
    add("--spare-nodes", type=whole(0), default=0, metavar="N", help="of SLURM's, kept in reserve")
    add("--requeue", action="store_true", help="in a batch job: on SIGUSR1, save and requeue")
    add("--dry-run", action="store_true", help="print the command, and run nothing")
    add_notify_option(add)
    add_job_options(add)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each rank runs")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    program = _program(command_after_options(arguments.command, "ddp run -n 4"))
    variables = _variables(arguments)
    # Our own variables mean the same after -x as in the environment, to this command too.
    os.environ.update({name: text for name, text in variables.items() if name.startswith("DDP_")})
    notify = take_notify_command(arguments.notify)
    variables.pop("DDP_NOTIFY", None)
    run_dir = _trainers_run_dir(program) or arguments.run_dir
    settings = resolve_settings(
        run_dir,
        arguments.hang_timeout,
        transport=arguments.transport,
        iface=arguments.iface,
        data_path=arguments.data_path,
    )
    if not arguments.backup:
        backup_mode()  # for its refusal
    hosts = []
    if arguments.hosts is not None:
        hosts = parse_hosts(arguments.hosts.split(","), "--hosts")
    elif arguments.hostfile:
        hosts = read_hostfile(arguments.hostfile)
    per_host = arguments.ranks_per_host
    if plan := plan_ranks(arguments.ranks, per_host, arguments.spare_nodes, bool(hosts)):
        arguments.ranks = plan.ranks
        if not hosts:
            hosts, per_host = [Slots(*node) for node in plan.room.items()], plan.per_host
        say(f"ddp run: {plan}")
    if arguments.requeue and not (slurm.job_id() and settings.run_dir_named):
        raise UsageError(
            "--requeue needs a SLURM job, and a run folder that the next run will find.\n"
            "Use it in a batch script, with --run-dir or DDP_RUN_DIR."
        )
    if not arguments.ranks:
        raise UsageError(
            "Give the number of ranks.\nFor example: ddp run -n 4 -- python -m ddp.train"
        )
    if not hosts and arguments.ranks > (arguments.ranks_per_host or arguments.ranks):
        raise UsageError("-n is more than --ranks-per-host, on one host.\nGive --hosts.")
    max_restarts = _restarts(arguments.max_restarts, arguments.ranks, arguments.min_ranks)
    timeout_s = host_timeout_s()
    variables["DDP_RUN_DIR"] = str(settings.run_dir.absolute())
    if not (run_dir or is_run_dir_chosen()):
        variables[ONE_OFF_RUN_DIR] = variables["DDP_RUN_DIR"]
    forward = [text.partition("=")[0] for text in arguments.x]
    job = JobSpec(
        launcher=find_launcher(arguments.launcher),
        layout=Layout(
            arguments.ranks,
            bind=arguments.bind,
            forward=forward,
            launcher_arguments=arguments.launcher_arg,
        ),
        hosts=hosts,
        per_host=per_host,
        variables=variables,
        program=program,
        run_dir=settings.run_dir.absolute(),
        min_ranks=arguments.min_ranks,
    )
    if arguments.dry_run:
        print(job.command())
        return 0
    standby = not arguments.no_standby and switch("DDP_STANDBY", default="1")
    return Run(
        job,
        max_restarts=max_restarts,
        requeue=arguments.requeue,
        standby=standby,
        notify=notify,
        host_timeout_s=timeout_s if settings.hang_timeout_s else 0,
    ).finish()


def _restarts(max_restarts: int | None, ranks: int, min_ranks: int | None) -> int:
    """Return the most restarts. Going on with fewer ranks is one, so --min-ranks allows some."""
    if not min_ranks:
        return max_restarts or 0
    if min_ranks > ranks:
        raise UsageError(
            f"--min-ranks is {min_ranks}, and the job has {counted(ranks, 'rank')}.\nLower it."
        )
    if max_restarts == 0:
        raise UsageError(
            "--min-ranks needs a restart to go on with fewer ranks.\nRaise --max-restarts."
        )
    return max_restarts or max(ranks - min_ranks, 1)


def _program(words: list[str]) -> list[str]:
    path = find_program(words[0], search_path())
    if ":" in words:
        raise UsageError(
            "mpirun would take the argument ':' to start a second program.\nRemove it."
        )
    return [path, *words[1:]]


def _trainers_run_dir(program: list[str]) -> str | None:
    """The trainer's flag beats our variable, so that is where its report will be."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--run-dir", nargs="?")
    ours = program[program.index("ddp.train") :] if "ddp.train" in program else []
    run_dir: str | None = parser.parse_known_args(ours)[0].run_dir
    return run_dir


def _variables(arguments: argparse.Namespace) -> dict[str, str]:
    wanted = {
        "DDP_HANG_TIMEOUT": arguments.hang_timeout,
        "DDP_TRANSPORT": arguments.transport,
        "DDP_IFACE": arguments.iface,
        "DDP_DATA_PATH": arguments.data_path,
        "DDP_NO_SHM": 1 if arguments.no_shm else None,
        BACKUP: arguments.backup,
        "OMP_NUM_THREADS": arguments.threads,
        "PATH": None if search_path() == os.environ.get("PATH") else search_path(),
    }
    for text in arguments.x:
        name, equals, value = text.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or not (equals or name in os.environ):
            raise UsageError(f"-x {text} names no variable that is set.\nWrite -x NAME=VALUE.")
        if wanted.get(name) is None or (equals and name == "PATH"):  # a flag beats its variable
            wanted[name] = value if equals else None
    # With a seed each, the ranks would go through a set of strings in different orders.
    if not (wanted.get("PYTHONHASHSEED") or os.environ.get("PYTHONHASHSEED")):
        wanted["PYTHONHASHSEED"] = 0
    return {name: str(value) for name, value in wanted.items() if value is not None}
