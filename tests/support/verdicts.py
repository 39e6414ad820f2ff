"""What the fault tests ask of a job and its report."""

from typing import NamedTuple

import psutil

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.report.text import printable
from launching import DEADLINE_S, PROGRAMS, TIMED_START

FAULTS = PROGRAMS / "faults.py"
SHORT, NEVER = {"DDP_HANG_TIMEOUT": "1.5"}, {"DDP_HANG_TIMEOUT": "600"}


class Case(NamedTuple):
    """The right verdict for a program, and the lines that each culprit's stack must have."""

    cause: str
    culprits: list[int]
    op: str  # "-" for any
    lines: list[int]

    @classmethod
    def parse(cls, text, lines):
        """From text such as "deadlock 0,1 send" or "healthy"."""
        cause, culprits, op = (*text.split(), "", "")[:3]
        return cls(cause, [int(rank) for rank in culprits.split(",") if rank], op, lines)

    def variables(self, short_s):
        """A fault that is proved must not need the timeout."""
        if self.cause in ("crashed", "exited", "mismatch"):
            return NEVER
        return {"DDP_HANG_TIMEOUT": str(short_s)} | (TIMED_START if self.op == "init" else {})


def journal_folders_of(job):
    mine = str(job.run_dir)
    return [s for s in JournalFolder.on_this_host() if any(i.run_dir == mine for i in s.ranks())]


def running_ranks(job, count=3):
    files = [job.folder / f"running-{rank}" for rank in range(count)]
    job.wait_until(lambda: all(file.exists() and file.read_text() for file in files))
    return [psutil.Process(int(file.read_text())) for file in files]


def monitored_ranks(job, count=3):
    """The ranks of a job on this host, once its sentinel has seen each of them alive."""
    ranks = running_ranks(job, count)
    (journals,) = journal_folders_of(job)
    job.wait_until(lambda: all(journals.files(rank.pid).followed.exists() for rank in ranks))
    return ranks


def sentinel_of(job, count=3):
    """A sentinel forks as it starts, so a look before it is at work may find two, or none."""

    def is_sentinel(process):
        try:
            return "ddp_watchdog.monitor.sentinel" in process.cmdline()
        except psutil.Error:
            return False

    def the_only_one():
        found = list(filter(is_sentinel, job.processes()))
        return len(found) == 1 and found[0]

    monitored_ranks(job, count)
    return job.wait_until(the_only_one)


def assert_told_once(output, report):
    """One report is printed, and its summary is repeated, unless input was refused."""
    summary = printable(report["summary"])
    assert output.count(f"ddp: {summary}") == 1, output
    refused = any(rank["failure"] == "refusal" for rank in report["ranks"])
    assert (f"In short: {summary}" in output) != refused, output


def assert_verdict(job, cause, culprits):
    report = job.finish(DEADLINE_S).report
    assert (report["cause"], report["culprits"]) == (cause, culprits), job.output
    assert job.returncode != 0
    assert_told_once(job.output, report)
    assert journal_folders_of(job) == []
    assert not (job.run_dir / "live").exists()
    return report


def marked_line(name, program=FAULTS):
    lines = program.read_text().splitlines()
    return 1 + next(i for i, line in enumerate(lines) if line.endswith(f"# {name}"))


def lines_of(holder):
    return [frame["line"] for frame in holder["stack"] if frame["file"].endswith("faults.py")]
