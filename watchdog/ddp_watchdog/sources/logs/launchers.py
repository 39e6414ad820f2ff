"""Reads what torchrun, SLURM, Open MPI and MPICH say about a job's end."""

import re
import signal
from collections.abc import Iterator

from ddp_watchdog.model.log_evidence import Event, Exit, Fact, Notice, Reporter
from ddp_watchdog.model.quote import Quote
from ddp_watchdog.sources.logs.lines import Passage, number

WORDS = dict.fromkeys(
    [
        *(b"exitcode", b"closing signal", b"death signal", b"restart worker", b"Setting OMP_NUM"),
        *(b"srun: error", b"CANCELLED", b"kill event", b"process rank", b"Process name:"),
        *(b"MPI_A", b"BAD TERMINATION", b"Remote daemon", b"Fatal Python", b"Full report: ddp"),
        b"erminat",  # of C++, NCCL's watchdog and torch.multiprocessing
    ],
    1000,
)
JOB_ID = re.compile(r"(?:StepId=|\*\*\* (?:JOB|STEP) |job step )(\d{1,12})\b")
PROGRAM = re.compile(r"(?:^|[ /])([\w.-]{1,100}) FAILED\n.{0,60}?-{8}", re.MULTILINE)

_RANK, _PID = r"(?P<rank>\d{1,6})", r"(?P<pid>\d{1,9})"
_CODE, _SIGNAL = r"(?P<code>-?\d{1,9})", r"(?P<signal>\d{1,2})"
_HOST = r"(?P<host>[\w.-]{1,100})"
_NEXT = r".*\n.{0,100}?"  # a collector may have put a time before each line


# A pattern without a space is for squeezed text, since its line is long enough to be wrapped.
_EXITS = [
    (reporter, re.compile(pattern))
    for reporter, pattern in [
        (
            Reporter.TORCHRUN,
            rf"failed\(exitcode:{_CODE}\)local_rank:(?P<local>\d{{1,6}})\(pid:{_PID}\)",
        ),
        (
            Reporter.SUMMARY,
            rf"host *: {_HOST}{_NEXT}rank *: {_RANK} \(local_rank: (?P<local>\d{{1,6}})\)"
            rf"{_NEXT}exitcode *: {_CODE} \(pid: {_PID}\)",
        ),
        (
            Reporter.SPAWN,
            rf"process (?P<local>\d{{1,6}}) terminated with "
            rf"(signal (?P<name>\w+)|exit code {_CODE})",
        ),
        (Reporter.SPAWN, r"-- Process (?P<local>\d{1,6}) terminated with the following error"),
        (
            Reporter.OPEN_MPI,
            rf"noticedthatprocessrank{_RANK}withPID{_PID}onnode{_HOST}exitedon"
            rf".{{0,80}}?signal{_SIGNAL}\(",
        ),
        (
            Reporter.OPEN_MPI,
            rf"hasexitedduetoprocessrank{_RANK}withPID{_PID}onnode{_HOST}exitingimproperly",
        ),
        (Reporter.OPEN_MPI, rf"Process name: \[\S+,{_RANK}\]{_NEXT}Exit code: +{_CODE}"),
        (Reporter.ABORT, rf"MPI_ABORTwasinvokedonrank{_RANK}incommunicatorMPI_COMM_WORLD"),
        (Reporter.ABORT, rf"Abort\({_CODE}\)onnode{_RANK}\([^)]{{0,40}}\):applicationcalledMPI_Ab"),
        (
            Reporter.MPICH,
            rf"BAD TERMINATION{_NEXT}(RANK {_RANK} )?PID {_PID} RUNNING AT {_HOST}"
            rf"{_NEXT}(EXIT (CODE|STATUS): {_CODE}|KILLED BY SIGNAL: {_SIGNAL})",
        ),
    ]
]
_NOTICES = [
    (event, re.compile(pattern))
    for event, pattern in [
        (Event.START, r"SettingOMP_NUM_THREADSenvironment|willrestartworkergroup"),
        (Event.ROOT_CAUSE, r"Root Cause \(first observed failure\)"),
        (Event.ENDS_PROCESS, rf"(?:Sending|Unabletoshutdown)process{_PID}(?:closingsignal|via)"),
        (Event.ENDS_PROCESS, rf"Terminatingprocess{_PID}viasignal"),
        (Event.LAUNCHER_SIGNALLED, r"Received[\w.]{1,20}deathsignal"),
        (Event.OUT_OF_MEMORY, r"Detected\d{1,9}oom[-_]killevent"),
        (Event.HOST_LOST, rf"srun: error: Node failure on {_HOST}"),
        (Event.HOST_LOST, rf"Remote daemon *: \S+ on node {_HOST}"),
        (Event.NATIVE_CRASH, r"(terminate called |Fatal Python error: ).*"),
        (Event.WAS_WATCHED, r"Full report: ddp report (?P<detail>.{1,1000})"),
    ]
]
_CANCELLED = re.compile(
    r"\*\*\*(JOB|STEP)[\w.+]{1,30}ON[\w.-]{1,100}CANCELLEDAT[^*]{1,40}?(?:DUETO([^*]{1,200}))?\*\*\*",
    re.IGNORECASE,
)
_REASONS = ("TIME LIMIT", "PREEMPTION", "JOB REQUEUE", "NODE FAILURE")
_TASKS = re.compile(rf"srun: error: {_HOST}: tasks? (?P<tasks>[\d,-]{{1,1000}}): (?P<reason>.+)")
_SPAN = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?")
_MOST_TASKS_A_HOST = 1024
_SIGNALS_BY_TEXT = {signal.strsignal(each): each for each in signal.Signals}


def read(passage: Passage) -> Iterator[Fact]:
    for reporter, pattern in _EXITS:
        for quote, fields in _matches(passage, pattern):
            yield Exit(
                quote,
                number(fields.get("rank")),
                reporter=reporter,
                code=_code(fields, reporter),
                host=fields.get("host") or "",
                pid=int(fields.get("pid") or 0),
                local_rank=number(fields.get("local")),
            )
    for event, pattern in _NOTICES:
        for quote, fields in _matches(passage, pattern):
            host, detail = fields.get("host", ""), fields.get("detail", "")
            yield Notice(
                quote, event=event, detail=detail, host=host, pid=int(fields.get("pid", 0))
            )
    if "CANCELLED" in passage.squeezed:
        yield from _cancellations(passage)
    yield from _tasks(passage)


def _matches(passage: Passage, pattern: re.Pattern[str]) -> Iterator[tuple[Quote, dict[str, str]]]:
    find = passage.find if " " in pattern.pattern else passage.find_squeezed
    return ((quote, found.groupdict()) for found, (quote, _, _) in find(pattern))


def _code(fields: dict[str, str], reporter: Reporter) -> int | None:
    if name := fields.get("name"):
        return -getattr(signal.Signals, name) if name in signal.Signals.__members__ else None
    if fields.get("signal"):
        return -int(fields["signal"])
    code = number(fields.get("code"))
    if code and 128 < code < 160 and reporter is not Reporter.ABORT:
        return 128 - code  # this is how a shell around the program reports a signal
    # MPICH prints a signal's number as if it were an exit code.
    return -code if reporter is Reporter.MPICH and code in (6, 7, 8, 9, 11, 15) else code


def _cancellations(passage: Passage) -> Iterator[Notice]:
    """The host that such a line names is merely the job's first, so it is not kept."""
    for found, (quote, _, _) in passage.find_squeezed(_CANCELLED):
        said = (found[2] or "").upper()
        reason = next((each for each in _REASONS if said.startswith(each.replace(" ", ""))), "")
        event = Event.JOB_CANCELLED if reason or found[1] == "JOB" else Event.STEP_CANCELLED
        yield Notice(quote, event=Event.HOST_LOST if "NODE" in reason else event, detail=reason)


def _tasks(passage: Passage) -> Iterator[Fact]:
    for found, (quote, _, _) in passage.find(_TASKS):
        reason, host = found["reason"].removesuffix(" (core dumped)"), found["host"]
        spans = [range(int(a), int(b or a) + 1) for a, b in _SPAN.findall(found["tasks"])]
        if sum(map(len, spans)) > _MOST_TASKS_A_HOST:
            continue
        exited = re.fullmatch(rf"Exited with exit code {_CODE}", reason)
        code = _code(exited.groupdict(), Reporter.SRUN) if exited else None
        if reason in _SIGNALS_BY_TEXT:
            code = -_SIGNALS_BY_TEXT[reason]
        for task in (task for span in spans for task in span):
            if reason == "Out Of Memory":
                yield Notice(quote, None, task, event=Event.OUT_OF_MEMORY, host=host)
            else:
                yield Exit(quote, None, task, reporter=Reporter.SRUN, code=code, host=host)
