"""`ddp attach`: why a job that was started with no help from us hangs, or is slow."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from ddp_watchdog.commands import sample
from ddp_watchdog.diagnosis.from_stacks import AttachResult, judge
from ddp_watchdog.launch.settings import resolve_settings
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.host_view import STILL_S, HostView
from ddp_watchdog.model.log import probe
from ddp_watchdog.model.trends import SampledHost
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.explain.from_stacks import gaps, whereabouts
from ddp_watchdog.report.storage import save_report, shelve_report
from ddp_watchdog.report.text import printable, render
from ddp_watchdog.sources.stacks.nodes import sample_slurm_job, watch_slurm_job
from ddp_watchdog.sources.stacks.ranks import FoundJob, jobs_of
from ddp_watchdog.sources.stacks.sampling import sample_job
from ddp_watchdog.sources.stacks.watching import WAIT_S, watch
from ddp_watchdog.system.files import nearest_existing
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.records import encode

_MOST_LISTED = 20
_COMMAND_WIDTH = 70
_LONGEST_WAIT_S = 24 * 3600
_SHORTEST_SAMPLE_S, _LONGEST_SAMPLE_S = 2, 600


def register(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It only reads, and the job runs on. Exit status 0: it makes progress, or was sampled. "
        "1: a verdict, in report.json. 2: a bad call, or no permission."
    )
    parser.add_argument("pid", nargs="?", type=int, metavar="PID", help="the launcher or any rank")
    parser.add_argument("--job", metavar="JOB_ID", help="a SLURM job, on all its nodes")
    parser.add_argument(
        "--wait",
        type=float,
        default=WAIT_S,
        metavar="SECONDS",
        help=f"the longest pause that is not taken for a stall (default: {WAIT_S:g})",
    )
    parser.add_argument(
        "--sample",
        type=float,
        metavar="SECONDS",
        help="sample a job that moves for that long, and say why it is slow",
    )
    parser.add_argument("--run-dir", metavar="DIR", help="where the report goes")
    parser.add_argument("--json", action="store_true", help="print the report's record, or null")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if (arguments.pid is None) == (arguments.job is None):
        raise UsageError(
            "Name one job.\nGive the PID of its launcher or of a rank, or --job JOB_ID."
        )
    if not STILL_S <= arguments.wait <= _LONGEST_WAIT_S:
        raise UsageError(
            f"--wait cannot be {arguments.wait:g}.\n"
            f"Give from {STILL_S:g} to {_LONGEST_WAIT_S} seconds."
        )
    settings = resolve_settings(arguments.run_dir)
    _check_run_dir(settings.run_dir)
    try:
        if arguments.sample is not None:
            sample.tell(_sampled_hosts(arguments), settings, as_json=arguments.json)
            return 0
        if arguments.job is None:
            rounds = watch(_job_of(arguments.pid), arguments.wait)
        else:
            rounds = watch_slurm_job(arguments.job, arguments.wait)
        views, result = _until_it_is_clear(rounds, arguments.wait)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    prose = sys.stderr if arguments.json else sys.stdout
    if result.progress:
        print(_progress_text(result), file=prose)
        if arguments.json:
            print("null")
        return 0
    if _cannot_see(result, views):
        cure = next(view.cure for view in views if view.cure)
        seen = [*whereabouts(result.conclusion), *gaps(result.conclusion)]
        lines = ["The ranks' stacks cannot be read, and /proc alone gives no verdict.", cure]
        raise UsageError(printable("\n".join([*lines, "", *seen])))
    report = build_report(result.conclusion)
    footer = f"Full report: ddp report {shlex.quote(str(settings.run_dir))}"
    try:
        shelve_report(settings.run_dir)
        save_report(report, settings.run_dir, settings.share_evidence)
    except OSError as error:
        footer = f"The report could not be saved in {settings.run_dir}: {error.strerror}."
    print(encode(report, indent=1) if arguments.json else f"{render(report)}\n")
    print(f"The job was left running. {footer}", file=prose)
    return 1


def _sampled_hosts(arguments: argparse.Namespace) -> list[SampledHost]:
    if not _SHORTEST_SAMPLE_S <= arguments.sample <= _LONGEST_SAMPLE_S:
        raise UsageError(
            f"--sample cannot be {arguments.sample:g}.\n"
            f"Give from {_SHORTEST_SAMPLE_S} to {_LONGEST_SAMPLE_S} seconds."
        )
    if arguments.job is not None:
        return sample_slurm_job(arguments.job, arguments.sample)
    return [sample_job(_job_of(arguments.pid), arguments.sample)]


def _until_it_is_clear(
    rounds: Iterator[list[HostView]], wait_s: float
) -> tuple[list[HostView], AttachResult]:
    """Take further rounds for as long as the job may only be pausing."""
    for number, views in enumerate(rounds):
        result = judge(views)
        if not result.may_be_a_pause or _cannot_see(result, views):
            break
        if not number and result.conclusion.waited_s < wait_s:
            print(
                f"ddp: nothing has moved for {result.conclusion.waited_s:.0f} s, which may be a "
                f"pause. Watching for about {wait_s:g} s in all; --wait sets that time.",
                file=sys.stderr,
            )
    return views, result


def _cannot_see(result: AttachResult, views: list[HostView]) -> bool:
    return result.conclusion.verdict.cause is Cause.UNDECIDED and any(view.cure for view in views)


def _check_run_dir(run_dir: Path) -> None:
    folder = nearest_existing(run_dir)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise UsageError(
            f"A report cannot be written in {run_dir}: {folder} is no folder that you may write.\n"
            "Choose another --run-dir."
        )


def _job_of(pid: int) -> FoundJob:
    process = Process.of(pid)
    if not process.state():
        raise UsageError(
            f"This host has no process {pid}.\n"
            "Attach on a host that runs the job's ranks, or under SLURM with --job JOB_ID."
        )
    jobs = jobs_of(process)
    if len(jobs) == 1:
        return jobs[0]
    if jobs:
        lines = [f"Process {pid} has started {len(jobs)} jobs.", "Give the PID of one of them:"]
        lines += map(_job_line, jobs[:_MOST_LISTED])
        if len(jobs) > _MOST_LISTED:
            lines.append(f"  and {len(jobs) - _MOST_LISTED} more")
        raise UsageError(printable("\n".join(lines)))
    if not process.program and os.geteuid():
        owner = probe(lambda: psutil.Process(pid).username(), "root")
        is_ours = owner == probe(lambda: psutil.Process().username(), "")
        raise UsageError(
            f"No permission to inspect process {pid}, which belongs to {owner}.\n"
            f"Run: sudo {'' if is_ours else f'-u {owner} '}{shlex.quote(sys.argv[0])} attach {pid}"
        )
    raise UsageError(
        f"Process {pid} ({printable(process.name)}) is no rank, and has started none here yet.\n"
        "Give the PID of mpirun, torchrun or a rank on a host that runs ranks, or --job JOB_ID."
    )


def _job_line(job: FoundJob) -> str:
    """Describe a job in a line such as `  4711  rank 0 of 4: python train.py --lr 0.1`."""
    number, process = min(job.ranks.items())
    words = (os.path.basename(word) or word for word in process.command())
    command = " ".join(" ".join(words).split())
    return f"  {process.pid}  rank {number} of {job.size}: {command[:_COMMAND_WIDTH]}"


def _progress_text(result: AttachResult) -> str:
    conclusion = result.conclusion
    if not conclusion.job.ranks:
        return "ddp: the job ended while it was watched."
    lines = [f"ddp: the job makes progress: {result.progress}.", *whereabouts(conclusion)]
    lines += gaps(conclusion)
    lines.append("A loop that never ends looks the same. If you suspect one, attach again later.")
    return printable("\n".join(lines))
