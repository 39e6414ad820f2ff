"""Joins the logs and dumps of one job into its evidence, and gives each fact its global rank."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log_evidence import (
    Event,
    Exit,
    Fact,
    LogEvidence,
    Notice,
    Reporter,
    Timeout,
)
from ddp_watchdog.report.phrases import first_few
from ddp_watchdog.sources.logs.files import Files
from ddp_watchdog.sources.logs.log_file import LogFile

_RANK_IN_NAME = re.compile(r"(?<!node.)(?<!local.)rank[-_.=]?(\d{1,6})(?!\d)", re.IGNORECASE)
_JOB_IN_NAME = re.compile(r"slurm-(\d+(?:_\d+)?)[^/]*$")
_STARTS_RANKS = (Reporter.TORCHRUN, Reporter.SUMMARY, Reporter.SPAWN)
_MOST_NOTES = 3


def read_logs(paths: Sequence[str]) -> LogEvidence:
    """Read files, folders, or `-` for the standard input. Their order makes no difference."""
    files = Files(paths)
    logs = files.logs
    job_id = _the_one_job(files)
    facts = [fact for log in logs for fact in _facts_with_tasks(log)]
    heard = {rank for log in logs for rank in log.scan.tagged_ranks}
    size = max((log.scan.stated_size for log in logs), default=0)
    if _tasks_are_ranks(facts, logs):
        facts = [replace(fact, rank=fact.task) if fact.rank is None else fact for fact in facts]
        tasks = {task for log in logs for task in (*log.tasks, _task_of(log)) if task is not None}
        heard |= tasks
        if len(tasks) > 1 and tasks == set(range(len(tasks))):
            size = size or len(tasks)
    notes = files.notes[:_MOST_NOTES]
    if more := len(files.notes[_MOST_NOTES:]):
        notes.append(f"{more:,} more files were passed over.")
    for log in [log for log in logs if log.skipped][:1]:
        notes.append(
            f"{log.name} has too many errors to read them all, so lines {log.skipped.start:,} to "
            f"{log.skipped.stop:,} were passed over."
        )
    for quote in [log.earlier[-1].quote for log in logs if log.earlier][:1]:
        notes.append(
            f"An earlier attempt ends near {quote.file}:{quote.line}, and is left out. For its "
            f"verdict, give the log up to there to `ddp report --logs -`."
        )
    for notice in [f for f in facts if isinstance(f, Notice) and f.event is Event.WAS_WATCHED][-1:]:
        notes.append(f"This job was watched, and has a better report: ddp report {notice.detail}")
    written = datetime.fromtimestamp(files.last_written).astimezone()
    return LogEvidence(
        facts=facts,
        dumps=sorted(files.dumps, key=lambda dump: dump.rank),
        files=[*(log.name for log in logs), *(dump.file for dump in files.dumps)],
        heard=frozenset(heard),
        stated_size=size,
        last_progress={log.name: log.scan.last_progress for log in logs},
        notes=notes,
        job_id=job_id,
        program=next(filter(None, (log.program for log in logs)), None),
        time=written.isoformat(timespec="seconds") if files.last_written else None,
    )


def _task_of(log: LogFile) -> int | None:
    """Return the rank in the name of a log, or of its folder."""
    numbers = _RANK_IN_NAME.findall("/".join(log.name.split("/")[-2:]))
    return int(numbers[-1]) if numbers else None


def _facts_with_tasks(log: LogFile) -> list[Fact]:
    """Give the task in the file's name to what a rank has printed with no label."""
    task = _task_of(log)
    return [
        fact
        if isinstance(fact, Exit | Notice) or fact.task is not None
        else replace(fact, task=task)
        for fact in log.facts
    ]


def _tasks_are_ranks(facts: Sequence[Fact], logs: Sequence[LogFile]) -> bool:
    """A task of srun or a file may also be a whole host, on which torchrun starts the ranks."""
    in_group: dict[int, set[int | None]] = defaultdict(set)
    for fact in facts:
        if isinstance(fact, Exit) and fact.reporter in _STARTS_RANKS:
            return False
        if isinstance(fact, Notice) and fact.event in (Event.START, Event.ENDS_PROCESS):
            return False
        if fact.task is not None and fact.rank not in (None, fact.task):
            return False
        if isinstance(fact, Timeout) and fact.task is not None:
            in_group[fact.task].add(fact.rank_in_group)
    named = (log for log in logs if _task_of(log) is not None)
    if any(log.scan.tagged_ranks - {_task_of(log)} for log in named):
        return False
    return all(len(ranks - {None}) <= 1 for ranks in in_group.values())


def _the_one_job(files: Files) -> str | None:
    """Return the job's id. Refuse the files of several jobs, as in a folder of old logs."""
    in_names = {
        found[1]: log.name for log in files.logs if (found := _JOB_IN_NAME.search(log.name))
    }
    in_lines = {log.job_id: log.name for log in files.logs if log.job_id}
    pids: dict[int | None, dict[int, str]] = defaultdict(dict)
    for fact in (fact for log in files.logs for fact in log.facts):
        if isinstance(fact, Exit) and fact.reporter is Reporter.SUMMARY:
            pids[fact.rank][fact.pid] = fact.quote.file
    dumps: dict[int, list[str]] = defaultdict(list)
    for dump in files.dumps:
        dumps[dump.rank].append(dump.file)
    rivals: list[Iterable[str]] = [in_names.values(), in_lines.values(), *dumps.values()]
    for names in map(set, [*rivals, *(each.values() for each in pids.values())]):
        if len(names) > 1:
            raise UsageError(
                f"These files are from different jobs: {first_few(sorted(names), 4)}.\n"
                "Give only the files of the job that you are asking about."
            )
    return next(iter(in_names or in_lines), None)
