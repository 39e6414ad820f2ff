"""Watches a SLURM job on all its nodes at once, through one extra step."""

import getpass
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

from ddp_watchdog.launch.own_python import own_python_command
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.host_view import STILL_S, HostView
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.trends import SampledHost
from ddp_watchdog.sources.stacks.ranks import jobs_among
from ddp_watchdog.sources.stacks.sampling import sample_job
from ddp_watchdog.sources.stacks.watching import LONGER_FOR_A_SLEEP, watch
from ddp_watchdog.system.processes import Process, all_pids
from ddp_watchdog.system.records import decode, encode

T = TypeVar("T")

_QUEUE_S = 20.0  # for squeue to answer
_STEP_S = 25.0  # for srun, on top of the time spent watching
_TO_CANCEL_S = 5.0  # between SIGTERM and SIGKILL
_MARK = "ddp-attach:"
_LINE_LENGTH = 512  # srun mixes longer lines with those of other tasks
# The SLURM variables to pass on. Any other would describe the caller's own allocation.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# Before SLURM 22.05, --overlap shares only CPUs, so the step must ask for no memory and no GPU.
# Some sites refuse these options, so a step that fails with them is tried without.
_NO_RESOURCES = ("--mem=0", "--gres=none")


def watch_slurm_job(name: str, wait_s: float) -> Iterator[list[HostView]]:
    """Yield every node's view after a short look, and again after the whole wait.

    Each look runs as one SLURM step. `name` is the job's id as squeue shows it, and may end with a
    step, as in 815.2.
    """
    yield _watch_in_a_step(name, STILL_S)
    if wait_s > STILL_S:
        yield _watch_in_a_step(name, wait_s)


def sample_slurm_job(name: str, seconds: float) -> list[SampledHost]:
    """Sample every node's ranks for that long."""
    job, hosts = _ask_every_node(name, "sample", seconds, SampledHost)
    _require_one_program(name, job, [(host.size, [p.rank for p in host.paces]) for host in hosts])
    return hosts


def _watch_in_a_step(name: str, wait_s: float) -> list[HostView]:
    job, views = _ask_every_node(name, "watch", wait_s, HostView)
    names = {view.job_name for view in views if view.communicates}
    views = [view for view in views if view.job_name in names or not names]
    _require_one_program(name, job, [(v.evidence.job.size, [*v.evidence.job.ranks]) for v in views])
    return views


def _ask_every_node(name: str, task: str, wait_s: float, kind: type[T]) -> tuple[str, list[T]]:
    """Run a task of `_answer` on each node, and return the job's plain id and all the records."""
    if not (match := re.fullmatch(r"(\d+(?:[_+]\d+)?)(?:\.(\d+))?", name)):
        raise UsageError(f"{name!r} is no job id.\nGive one as `squeue` shows it, such as 815.")
    if not (shutil.which("squeue") and shutil.which("srun")):
        raise UsageError("--job needs SLURM's squeue and srun.\nWithout SLURM, give a PID.")
    job_name, step = match.groups(default="")
    job, nodes = _running_job(job_name)
    options = [f"--jobid={job}", "--overlap", f"--nodes={nodes}", f"--ntasks={nodes}"]
    options += ["--ntasks-per-node=1", "--mpi=none", "--immediate=10", "--job-name=ddp-attach"]
    options += ["--label", "--input=none", "--chdir=/", "--kill-on-bad-exit=0", "--wait=0"]
    program = own_python_command(__name__, task, job, step, wait_s)
    deadline_s = _STEP_S + wait_s * LONGER_FOR_A_SLEEP
    for resources in (_NO_RESOURCES, ()):
        output, errors = _run(["srun", *options, *resources, *program], deadline_s)
        if answers := _answers(output, kind):
            break
        _running_job(job_name)  # it may have ended meanwhile
    else:
        raise UsageError(
            f"No node of job {job} answered: {errors or 'srun gave no reason'}\n"
            f"Check that `srun --overlap --jobid={job} {sys.executable} -V` works, "
            "or log in to a node and give a PID."
        )
    return job, [record for answer in answers for record in answer]


def _require_one_program(name: str, job: str, seen: list[tuple[int, list[int]]]) -> None:
    """`seen` has the job's size and the ranks, for each node."""
    if not seen:
        raise UsageError(
            f"Job {name} runs no distributed program at the moment.\n"
            "Its ranks may not have started yet: see its output, and attach again."
        )
    numbers = [number for _, ranks in seen for number in ranks]
    if len(set(numbers)) < len(numbers) or len({size for size, _ in seen}) > 1:
        raise UsageError(
            f"Job {name} runs several distributed programs.\n"
            f"Name a step of `squeue --steps --jobs={job}`, as in --job {job}.0, or give a PID."
        )


def _running_job(name: str) -> tuple[str, str]:
    """Return the job's plain id and its number of nodes. Refuse a job that we cannot attach to."""
    query = ["squeue", "--noheader", "--format=%A %T %D %u", f"--jobs={name}"]
    output, errors = _run(query, _QUEUE_S)
    rows = [row for row in map(str.split, output.splitlines()) if len(row) == 4]
    if len(rows) > 1:
        raise UsageError(f"Job {name} has several parts.\nName one as `squeue` shows it.")
    if not rows:
        raise UsageError(
            f"SLURM has no running job {name}{f' ({errors})' if errors else ''}.\n"
            f"See `squeue --me`. For a job that has ended, try `ddp report --job {name}`."
        )
    job, state, nodes, user = rows[0]
    if state != "RUNNING":
        raise UsageError(f"Job {name} is {state.lower()}, not running.\nAttach while it runs.")
    if os.geteuid() and user != getpass.getuser():
        raise UsageError(
            f"Job {name} belongs to {user}.\nRun: sudo -u {user} ddp attach --job {name}"
        )
    return job, nodes


def _run(command: list[str], deadline_s: float) -> tuple[str, str]:
    """Run a SLURM command, and return its output and its last line of errors.

    It is ended at the deadline, since a node may never answer.
    """
    own = ("SLURM_", "SRUN_", "SQUEUE_")
    variables = {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(own)}
    pipe = subprocess.PIPE
    no_input = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=no_input, stdout=pipe, stderr=pipe, env=variables) as tool:
        for end, wait_s in ((tool.terminate, deadline_s), (tool.kill, _TO_CANCEL_S)):
            try:
                tool.communicate(timeout=wait_s)
            except subprocess.TimeoutExpired:
                end()
            else:
                break
        output, errors = (text.decode(errors="replace") for text in tool.communicate())
    return output, errors.strip().rpartition("\n")[2]


def _answers(output: str, kind: type[T]) -> list[list[T]]:
    """Put each task's lines together, and decode them into that node's records."""
    texts: dict[str, str] = defaultdict(str)
    for task, piece in re.findall(rf"^ *(\d+): {_MARK}(.*)$", output, re.MULTILINE):
        texts[task] += piece
    answers = []
    for text in texts.values():
        with ignoring(ValueError):  # it was cut short
            answers.append(decode(text, list[kind]))  # type: ignore[valid-type]
    return answers


def _answer(task: str, job_id: str, step: str, wait_s: str) -> None:
    """Watch or sample this node's ranks, and print the records. The extra step runs this."""
    network = Process.of(os.getpid()).namespace("net")

    def is_wanted(rank: Process) -> bool:
        variables = rank.environment()
        own_step = variables.get("SLURM_STEP_ID")
        in_step = own_step == step if step else own_step != os.environ.get("SLURM_STEP_ID")
        # One machine may hold several nodes, each with a network of its own.
        on_this_node = rank.namespace("net") == network
        return variables.get("SLURM_JOB_ID") == job_id and in_step and on_this_node

    # Two jobs are enough for the caller to see that there are several.
    jobs = jobs_among(filter(is_wanted, map(Process.of, all_pids())))[:2]
    if task == "sample":
        seconds = float(wait_s) / max(len(jobs), 1)
        text = encode([sample_job(job, seconds) for job in jobs if job.communicates])
    else:
        text = encode([view for job in jobs for view in [*watch(job, float(wait_s))][-1]])
    for start in range(0, len(text), _LINE_LENGTH):
        print(_MARK + text[start : start + _LINE_LENGTH])


if __name__ == "__main__":
    _answer(*sys.argv[1:])
