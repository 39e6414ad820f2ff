"""Puts a verdict into words: one summary line, the evidence, and what to try."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ddp_watchdog.diagnosis import Cause, Verdict
from ddp_watchdog.evidence import Frame, JobSnapshot, RankSnapshot, Stack
from ddp_watchdog.frames import place_text, telling_frame
from ddp_watchdog.patience import Activity
from ddp_watchdog.phrases import call_text, capitalised, name_ranks, size_text
from ddp_watchdog.stacks import Sample


@dataclass(frozen=True)
class Findings:
    """Everything that a report is made from."""

    job: JobSnapshot
    verdict: Verdict
    waited_s: float = 0.0
    samples: Mapping[int, Sample] = field(default_factory=dict)
    activity: Mapping[int, Activity | None] = field(default_factory=dict)

    def stack(self, rank: int) -> Stack:
        seen = self.job.ranks[rank]
        if seen.failure:
            return seen.failure.stack
        return self.samples.get(rank, Sample()).stack or seen.last_stack

    @property
    def chief(self) -> RankSnapshot:
        """The culprit whose details stand for all of them."""
        return self.job.ranks[next(r for r in self.verdict.culprits if r in self.job.ranks)]

    @property
    def line(self) -> Frame | None:
        return telling_frame(self.stack(self.chief.rank))


@dataclass(frozen=True)
class Explanation:
    summary: str
    evidence: list[str]
    advice: list[str]


def explain(findings: Findings) -> Explanation:
    return _EXPLAINERS[findings.verdict.cause](findings)


def warning(findings: Findings) -> str:
    """One line about a job that may yet recover."""
    verdict = findings.verdict
    if verdict.cause is Cause.STALLED:
        opening = f"{_happened(findings, 'is late', 'are late')}."
    else:
        opening = explain(findings).summary
    quiet = f"No call has completed for {findings.waited_s:.0f} s."
    return " ".join([opening, *(_waiters(findings) or [quiet])])


def _happened(findings: Findings, verb: str, plural_verb: str = "") -> str:
    culprits, chief = findings.verdict.culprits, findings.chief
    several = len(culprits) > 1
    details = [
        "" if chief.step is None else f"at step {chief.step}",
        f'in phase "{chief.phase}"' if chief.phase else "",
        f"at {place_text(findings.line)}" if findings.line else "",
        f"on host {chief.host}",
    ]
    where = ", ".join(filter(None, details))
    if several:
        return f"{name_ranks(culprits)} {plural_verb or verb}; rank {chief.rank} {where}"
    return f"{name_ranks(culprits)} {verb} {where}"


def _waiters(findings: Findings) -> list[str]:
    groups: dict[str, list[int]] = {}
    for rank in findings.verdict.waiting:
        if rank in findings.job.ranks:
            for call in findings.job.ranks[rank].waits:
                groups.setdefault(call_text(call), []).append(rank)
    time = f" {findings.waited_s:.0f} s" if findings.waited_s >= 1 else ""
    return [f"{capitalised(name_ranks(r))} waited{time} in {call}." for call, r in groups.items()]


def _line_or(findings: Findings, otherwise: str) -> str:
    line = findings.line
    return f"{os.path.basename(line.file)}:{line.line}" if line else otherwise


def _stalled(findings: Findings) -> Explanation:
    evidence = _waiters(findings) or [f"No rank made a call for {findings.waited_s:.0f} s."]
    chief = findings.chief
    activity = findings.activity.get(chief.rank)
    if activity:
        evidence.append(
            f"Rank {chief.rank} (pid {chief.pid}) was alive and "
            f"{'busy' if activity.busy else 'idle'}: {activity.cores:.0%} of a core and "
            f"{size_text(round(activity.bytes_per_s))}/s of I/O, children included."
        )
    line = _line_or(findings, f"rank {chief.rank}")
    advice = [
        f"Check whether the work at {line} can loop for ever."
        if activity and activity.busy
        else f"Find what {line} is waiting for on {chief.host}.",
        'If the wait is expected, wrap it in ddp.phase("name", timeout_s=3600), '
        "or raise --hang-timeout or DDP_HANG_TIMEOUT.",
    ]
    return Explanation(f"{_happened(findings, 'stalled')}.", evidence, advice)


def _stopped(findings: Findings) -> Explanation:
    summary = f"{_happened(findings, 'was stopped', 'were stopped')}."
    advice = f"Find what sent SIGSTOP or SIGTSTP to pid {findings.chief.pid}."
    return Explanation(summary, _waiters(findings), [advice])


def _crashed(findings: Findings) -> Explanation:
    chief, opening = findings.chief, _happened(findings, "crashed")
    if chief.failure is None:
        silent = (
            f"Rank {chief.rank} (pid {chief.pid}) ended with no exception and no signal that it "
            "could record: SIGKILL, or a direct exit such as os._exit or MPI_Abort."
        )
        advice = f"Look for the out-of-memory killer in `dmesg` on {chief.host}."
        return Explanation(f"{opening}.", [*_waiters(findings), silent], [advice])
    headline, *rest = chief.failure.message.splitlines() or [""]
    if chief.failure.kind == "refusal" and rest:
        return Explanation(f"{opening}: {headline}", _waiters(findings), rest)
    if chief.failure.kind == "signal":
        advice = f"Look at the native code that {_line_or(findings, 'the rank')} calls."
    else:
        advice = f"Fix the error at {_line_or(findings, 'the end of the traceback')}."
    return Explanation(f"{opening}: {headline}", _waiters(findings), [advice])


def _exited(findings: Findings) -> Explanation:
    summary = f"{name_ranks(findings.verdict.culprits)} exited while other ranks still had calls."
    advice = [
        "Give every rank the same number of steps; ddp.DataLoader does.",
        "Decide an early stop together: reduce the flag before any rank leaves the loop.",
    ]
    return Explanation(summary, _waiters(findings), advice)


def _mismatch(findings: Findings) -> Explanation:
    failures = (rank.failure for rank in findings.job.ranks.values())
    message = next(f.message for f in failures if f and f.kind == "mismatch")
    headline, *evidence, advice = message.splitlines()
    for rank in findings.verdict.culprits[:1]:
        if rank in findings.job.ranks and findings.line:
            evidence.append(f"Rank {rank} was at {place_text(findings.line)}.")
    return Explanation(f"mismatch: {headline}", evidence, [advice])


def _deadlock(findings: Findings) -> Explanation:
    summary = f"deadlock: {name_ranks(findings.verdict.culprits)} wait for each other."
    advice = (
        "Make every rank call the same collectives and backward passes in the same order. "
        "Look for one under `if rank == 0`."
    )
    return Explanation(summary, _waiters(findings), [advice])


def _cancelled(findings: Findings) -> Explanation:
    told = [rank for rank in findings.job.ranks.values() if rank.cancelled_by]
    evidence = f"{capitalised(name_ranks(r.rank for r in told))} got {told[0].cancelled_by}."
    advice = "If you did not cancel it, check the job's time limit and the launcher's output."
    return Explanation("the job was cancelled from outside.", [evidence], [advice])


def _undecided(findings: Findings) -> Explanation:
    job, evidence = findings.job, _waiters(findings)
    if not any(rank.alive for rank in job.ranks.values()):
        evidence.append("Every rank on this host died at once, and none recorded why.")
        advice = "Check the launcher's output, the scheduler's log and `dmesg`."
    elif job.unseen:
        evidence.append(
            f"There is no journal here for {name_ranks(job.unseen)}: "
            "on another host, or not yet in ddp.init()."
        )
        advice = "Look at those ranks, for example with `py-spy dump --pid PID`."
    else:
        evidence.append("No rank is missing from the call.")
        advice = "Check the network and MPI's transport settings."
    return Explanation("undecided: the evidence singles out no rank.", evidence, [advice])


_EXPLAINERS: dict[Cause, Callable[[Findings], Explanation]] = {
    Cause.STALLED: _stalled,
    Cause.STOPPED: _stopped,
    Cause.CRASHED: _crashed,
    Cause.EXITED: _exited,
    Cause.MISMATCH: _mismatch,
    Cause.DEADLOCK: _deadlock,
    Cause.CANCELLED: _cancelled,
    Cause.UNDECIDED: _undecided,
}
