"""Puts a verdict into words: one summary line, the evidence, and what to try."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from ddp_watchdog.diagnosis.causes import FINALIZE, before_the_end, explain_silence
from ddp_watchdog.model.evidence import UNKNOWN_ARGUMENTS, Call, Counts, Kind, Stack
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.frames import place_text, telling_frame, without_interception
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.network_explanation import (
    transport_advice,
    transport_evidence,
    transport_summary,
)
from ddp_watchdog.report.phrases import (
    call_text,
    capitalised,
    describe_disagreement,
    name_hosts,
    name_ranks,
    size_text,
)
from ddp_watchdog.report.record import CallRecord
from ddp_watchdog.system import native

_MOST_WAITS = 4
_NOTABLE_WAIT_S = 3.0


@dataclass(frozen=True)
class Explanation:
    """The words of a report."""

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
    culprits, culprit = findings.verdict.culprits, findings.culprit
    several = len(culprits) > 1
    details = [
        "" if culprit.step is None else f"at step {culprit.step}",
        f'in phase "{culprit.phase}"' if culprit.phase else "",
        f"at {place_text(findings.line)}" if findings.line else "",
        f"on host {culprit.host}",
    ]
    where = ", ".join(filter(None, details))
    if several:
        return f"{name_ranks(culprits)} {plural_verb or verb}; rank {culprit.rank} {where}"
    return f"{name_ranks(culprits)} {verb} {where}"


def _waiters(findings: Findings) -> list[str]:
    """A line for each call that ranks wait in. The verdict's own call comes first."""
    verdict, ranks = findings.verdict, findings.job.ranks
    if verdict.call is FINALIZE:
        return [f"{capitalised(name_ranks(verdict.waiting))} had finished, and waited in finalize."]
    groups: dict[object, tuple[Call, list[int]]] = {}
    for rank in verdict.waiting:
        for call in ranks[rank].waits if rank in ranks else ():
            groups.setdefault(_identity(call), (call, []))[1].append(rank)
    named = verdict.call and _identity(verdict.call)
    ordered = sorted(groups, key=lambda key: (key != named, -len(groups[key][1])))
    time = f" {findings.waited_s:.0f} s" if findings.waited_s >= 1 else ""
    lines = [
        f"{capitalised(name_ranks(set(members)))} waited{time} in {call_text(CallRecord.of(call))}."
        for call, members in map(groups.__getitem__, ordered[:_MOST_WAITS])
    ]
    more = len(ordered) - _MOST_WAITS
    return lines + [f"Ranks waited in {more:,} other calls too."] * (more > 0)


def _identity(call: Call) -> object:
    return call.op, call.comm, call.label, call.peer, call.tag, call.collective and call.seq


def _line_or(findings: Findings, otherwise: str) -> str:
    line = findings.line
    return f"{os.path.basename(line.file)}:{line.line}" if line else otherwise


def _stalled(findings: Findings) -> Explanation:
    evidence = _waiters(findings) or [f"No rank made a call for {findings.waited_s:.0f} s."]
    culprit = findings.culprit
    activity = findings.evidence.activity(culprit.rank)
    if activity:
        evidence.append(
            f"Rank {culprit.rank} (pid {culprit.pid}) was alive and "
            f"{'busy' if activity.busy else 'idle'}: {activity.cores:.0%} of a core and "
            f"{size_text(round(activity.bytes_per_s))}/s of I/O, children included."
        )
    line = _line_or(findings, f"rank {culprit.rank}")
    advice = [
        f"Check whether the work at {line} can loop for ever."
        if activity and activity.busy
        else f"Find what {line} is waiting for on {culprit.host}.",
        'If the wait is expected, wrap it in ddp.phase("name", timeout_s=3600), '
        "or raise --hang-timeout or DDP_HANG_TIMEOUT.",
    ]
    sample = findings.evidence.samples.get(culprit.rank)
    if culprit.waits_for_gpu or (sample and native.waits_for_gpu(sample.native)):
        advice[0] = (
            f"Check `nvidia-smi` and `dmesg` on {culprit.host}. To find a kernel that never ends, "
            "run with CUDA_LAUNCH_BLOCKING=1."
        )
        stuck = _happened(findings, "stalled waiting for its GPU", "stalled")
        return Explanation(f"{stuck}.", evidence, advice)
    if sample and not (activity and activity.busy) and _waits_for_a_child(sample.stack):
        stacks = ((pid, without_interception(stack)) for pid, stack in sample.children.items())
        # Idle workers wait for work in a queue; the blocked one is in the dataset's code.
        for pid, stack in stacks:
            if (frame := telling_frame(stack)) and frame not in sample.stack:
                advice[0] = (
                    f"Its worker (pid {pid}) is blocked at {place_text(frame)}. "
                    "Find what that waits for, or try again with no loader workers."
                )
                break
    return Explanation(f"{_happened(findings, 'stalled')}.", evidence, advice)


def _waits_for_a_child(stack: Stack) -> bool:
    return any("/multiprocessing/" in f.file or "/utils/data/" in f.file for f in stack)


def _stopped(findings: Findings) -> Explanation:
    summary = f"{_happened(findings, 'was stopped', 'were stopped')}."
    advice = f"Find what sent SIGSTOP or SIGTSTP to pid {findings.culprit.pid}."
    if findings.culprit.in_kernel:
        summary = f"{_happened(findings, 'was stuck in the kernel', 'were stuck in the kernel')}."
        advice = f"Check the file systems and drivers of {findings.culprit.host}, and its `dmesg`."
    return Explanation(summary, _waiters(findings), [advice])


def _crashed(findings: Findings) -> Explanation:
    culprit, opening = findings.culprit, _happened(findings, "crashed")
    if culprit.failure is None:
        silent = (
            f"Rank {culprit.rank} (pid {culprit.pid}) ended with no exception and no signal "
            "that it could record: SIGKILL, or a direct exit such as os._exit or MPI_Abort."
        )
        advice = f"Look for the out-of-memory killer in `dmesg` on {culprit.host}."
        if any(t.out_of_memory and t.host == culprit.host for t in findings.evidence.hosts):
            silent = f"The out-of-memory killer struck on {culprit.host} during the job."
            advice = "Ask for more memory, or lower the batch size or the ranks on each host."
        return Explanation(f"{opening}.", [*_waiters(findings), silent], [advice])
    headline, *rest = culprit.failure.message.splitlines() or [""]
    if culprit.failure.kind == "refusal" and rest:
        return Explanation(f"{opening}: {headline}", _waiters(findings), rest)
    if culprit.failure.kind == "signal":
        advice = f"Look at the native code that {_line_or(findings, 'the rank')} calls."
    else:
        advice = f"Fix the error at {_line_or(findings, 'the end of the traceback')}."
    return Explanation(f"{opening}: {headline}", _waiters(findings), [advice])


def _exited(findings: Findings) -> Explanation:
    culprits = findings.verdict.culprits
    hosts = name_hosts(findings.rank(rank).host for rank in culprits)
    where = f", on {hosts}" if findings.evidence.route.hosts != 1 else ""
    summary = f"{name_ranks(culprits)} exited while other ranks still had calls{where}."
    advice = [
        "A rank with one batch fewer does this. Give all the same number, as ddp.DataLoader does.",
        "Decide an early stop together: reduce the flag before any rank leaves the loop.",
    ]
    evidence, call, culprit = _waiters(findings), findings.verdict.call, findings.culprit
    if call and call.collective:
        made = culprit.counts.get(call.comm, Counts()).entered
        evidence.append(f"Rank {culprit.rank} made {made} collectives there; this is #{call.seq}.")
    elif call and call.kind in (Kind.SEND, Kind.RECEIVE):
        advice = ["Give every send a receive with the same tag, before either rank finishes."]
    return Explanation(summary, evidence, advice)


def _mismatch_in_journals(findings: Findings, call: Call) -> Explanation:
    versions = findings.verdict.versions
    views = {
        rank: c.op if c.arguments in ("", UNKNOWN_ARGUMENTS) else f"{c.op} ({c.arguments})"
        for rank, c in sorted(versions.items())
    }
    place = f"call #{call.seq} on communicator {call.comm}"
    if len(set(views.values())) == 1:
        culprits = name_ranks(findings.verdict.culprits)
        return Explanation(
            f"mismatch: {culprits} made a call that the other ranks made differently.",
            [f"MPI let it pass, some time before {place}. The call itself is no longer on record."],
            ["Compare the dtype, count, operator and root that the ranks pass to each collective."],
        )
    site = findings.line
    evidence = f"That was {place}" + (
        f"; rank {findings.culprit.rank} made it at {place_text(site)}." if site else "."
    )
    if len({c.op for c in versions.values()}) > 1:
        advice = "Make every rank call the same collectives. Look for one under `if rank == 0`."
    else:
        advice = "Pass the same dtype, count, operator and root on every rank."
    return Explanation(f"mismatch: {describe_disagreement(views, 'called')}.", [evidence], [advice])


def _disagreement(findings: Findings) -> Explanation:
    verdict = findings.verdict
    if verdict.versions and verdict.call:
        return _mismatch_in_journals(findings, verdict.call)
    failures = (rank.failure for rank in findings.job.ranks.values())
    message = next(f.message for f in failures if f and f.kind == verdict.cause.value)
    headline, *evidence, advice = message.splitlines()
    for rank in findings.verdict.culprits[:1]:
        if rank in findings.job.ranks and findings.line:
            evidence.append(f"Rank {rank} was at {place_text(findings.line)}.")
    return Explanation(f"{verdict.cause.value}: {headline}", evidence, [advice])


def _deadlock(findings: Findings) -> Explanation:
    summary = f"deadlock: {name_ranks(findings.verdict.culprits)} wait for each other."
    advice = (
        "Make every rank call the same collectives and backward passes in the same order. "
        "Look for one under `if rank == 0`."
    )
    call = findings.verdict.call
    if call and call.kind in (Kind.SEND, Kind.RECEIVE):
        advice = "Use Sendrecv, or Isend and Irecv. Check that each message's tags and peers match."
    if len(findings.verdict.culprits) == 1:
        summary = f"deadlock: rank {findings.culprit.rank} waits for itself."
    return Explanation(summary, _waiters(findings), [advice])


def _transport(findings: Findings) -> Explanation:
    evidence = [*_waiters(findings), *transport_evidence(findings)]
    return Explanation(transport_summary(findings), evidence, transport_advice(findings))


def _unreachable(findings: Findings) -> Explanation:
    culprits = findings.verdict.culprits
    hosts = name_hosts(findings.rank(rank).host for rank in culprits)
    evidence = "No evidence has come from there, although the run folder works."
    advice = f"Check that {hosts} is up, and can reach the run folder. Leave it out if not."
    if hosts.startswith("hosts"):
        advice = "Check that they are up, and can reach the run folder. Leave them out if not."
    summary = f"unreachable: {hosts}, with {name_ranks(culprits)}, stopped answering."
    return Explanation(summary, [*_waiters(findings), evidence], [advice])


def _held_up_at_the_end(findings: Findings) -> list[str]:
    """For a job ended from outside. It is no verdict: the wait had not yet reached its limit."""
    silent_s = min((t.silent_before_end_s for t in findings.evidence.hosts), default=0.0)
    job = before_the_end(findings.job)
    if silent_s < _NOTABLE_WAIT_S or (verdict := explain_silence(job)).cause is not Cause.STALLED:
        return []
    late = _happened(Findings(job, verdict, silent_s, findings.evidence), "was late", "were late")
    return [f"No call had completed for {silent_s:.0f} s, and {late}."]


def _cancelled(findings: Findings) -> Explanation:
    told = [rank for rank in findings.job.ranks.values() if rank.cancelled_by]
    evidence = f"{capitalised(name_ranks(r.rank for r in told))} got {told[0].cancelled_by}."
    if unseen := findings.job.unseen:
        evidence += f" Nothing was heard of {name_ranks(unseen)}, where it may have failed first."
    advice = "If you did not cancel it, check the job's time limit and the launcher's output."
    return Explanation(
        "the job was cancelled from outside.", [evidence, *_held_up_at_the_end(findings)], [advice]
    )


def _undecided(findings: Findings) -> Explanation:
    job, evidence = findings.job, _waiters(findings)
    if dead := [rank for rank in job.ranks.values() if rank.died_silently]:
        evidence.append(
            f"{capitalised(name_ranks(r.rank for r in dead))} died on "
            f"{name_hosts(r.host for r in dead)}, in no known order, and none recorded why."
        )
        evidence += _held_up_at_the_end(findings)
        advice = "Check the launcher's output, the scheduler's log and `dmesg`."
    elif job.unseen:
        evidence.append(
            f"There is no journal here for {name_ranks(job.unseen)}: "
            "not yet started, or on a host that does not share the run folder."
        )
        advice = "Copy the run folder of each host to one place, and give them all to `ddp report`."
    else:
        evidence.append("Some ranks are in calls whose partners are not recorded.")
        advice = "Compare the stacks below: every rank must reach the same fence or file call."
    return Explanation("undecided: the evidence singles out no rank.", evidence, [advice])


_EXPLAINERS: dict[Cause, Callable[[Findings], Explanation]] = {
    Cause.STALLED: _stalled,
    Cause.STOPPED: _stopped,
    Cause.CRASHED: _crashed,
    Cause.EXITED: _exited,
    Cause.MISMATCH: _disagreement,
    Cause.DIVERGED: _disagreement,
    Cause.TRANSPORT: _transport,
    Cause.UNREACHABLE: _unreachable,
    Cause.DEADLOCK: _deadlock,
    Cause.CANCELLED: _cancelled,
    Cause.UNDECIDED: _undecided,
}
