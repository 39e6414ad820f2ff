"""Explains a verdict on logs, and says what they leave open."""

import signal
from collections import defaultdict
from collections.abc import Callable, Iterable

from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call
from ddp_watchdog.model.frames import place_text, telling_frame
from ddp_watchdog.model.log_evidence import (
    Basis,
    Error,
    Event,
    Exit,
    FromLogs,
    LogEvidence,
    Notice,
    Reporter,
    StallWarning,
)
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.explain.common import Explanation, call_views, wait_lines
from ddp_watchdog.report.phrases import (
    call_text,
    capitalised,
    counted,
    describe_disagreement,
    first_few,
    name_hosts,
    name_ranks,
)
from ddp_watchdog.report.record import CallRecord

_WHY_CANCELLED = {
    "TIME LIMIT": "the job reached its time limit",
    "PREEMPTION": "the job was preempted",
    "JOB REQUEUE": "the job was requeued",
}
_GIVE_ALL_LOGS = "If other hosts or ranks have logs of their own, give those too."
_SAME_CALLS = "Make every rank make the same calls, in the same order and with the same sizes."
_LOOK_FOR_MEMORY = (
    "That is most often for lack of memory, which the log does not prove. Look for the process in "
    "`dmesg` on its host, or at MaxRSS in `sacct`."
)


def explain_from_logs(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    words = _EXPLAINERS[logs.basis](conclusion, logs)
    evidence = [*words.evidence, *_about_the_launcher(conclusion, logs), *logs.evidence.notes]
    summary = f"{conclusion.verdict.cause.value}: {words.summary}."
    return Explanation(summary, evidence, [*words.advice, _next_time(logs.evidence)])


def no_failure_text(evidence: LogEvidence) -> str:
    """Say that the logs show no failure, and what in them might be taken for one."""
    files = evidence.files[0] if len(evidence.files) == 1 else counted(len(evidence.files), "file")
    lines = [f"ddp: no failure shows in {files}."]
    for kind, noun in ((Error, "traceback"), (StallWarning, "stall warning")):
        for last in (facts := evidence.of(kind))[-1:]:
            place = f"{last.quote.file}:{last.quote.line}"
            lines.append(f"The job went on after {counted(len(facts), noun)}, the last at {place}.")
    hidden = "A job that hangs, or is killed together with its launcher, may leave no such line."
    return "\n".join([*lines, *evidence.notes, hidden, _next_time(evidence)])


def _next_time(evidence: LogEvidence) -> str:
    reporters = {each.reporter for each in evidence.of(Exit)}
    launcher = "torchrun"
    if reporters & {Reporter.OPEN_MPI, Reporter.MPICH} or evidence.of(StallWarning):
        launcher = "mpirun"
    elif Reporter.SRUN in reporters:
        launcher = "srun"
    return (
        f"Next time, put `ddp watch --` before the launch command: `ddp watch -- {launcher} ...` "
        "names the rank, the line and the cause, and ends a hang within seconds."
    )


def _waits(conclusion: Conclusion, ranks: Iterable[int] = ()) -> list[str]:
    """Write a line for each call that these ranks waited in, or else the verdict's waiters."""
    groups: dict[Call, list[int]] = defaultdict(list)
    for number in ranks or conclusion.verdict.waiting:
        groups[conclusion.job.ranks[number].waits[0]].append(number)
    time = f" {conclusion.waited_s:,.0f} s" if conclusion.waited_s >= 1 else ""
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    return wait_lines(ordered, time, with_places=True)


def _about_the_launcher(conclusion: Conclusion, logs: FromLogs) -> list[str]:
    """People believe torchrun's "Root Cause", so say it when that rank only waited."""
    entries = [each for each in logs.evidence.of(Exit) if each.reporter is Reporter.SUMMARY]
    named = {
        next((each.rank for each in entries if heading.quote.precedes(each.quote)), None)
        for heading in logs.evidence.notices(Event.ROOT_CAUSE)[:100]
    }
    if not (victims := [rank for rank in conclusion.verdict.waiting if rank in named]):
        return []
    return [
        f'torchrun gives {name_ranks(victims)} as the "Root Cause", which means only that it was '
        "the first to exit. It had been waiting for others."
    ]


def _who(conclusion: Conclusion, logs: FromLogs) -> str:
    """Name the culprits, or else the process as well as the launcher does."""
    culprits = conclusion.verdict.culprits
    ends = [fact for fact in logs.facts if isinstance(fact, Exit)]
    if culprits:
        hosts = [*filter(None, (conclusion.rank(rank).host for rank in culprits))]
        return name_ranks(culprits) + (f" on {name_hosts(hosts)}" if hosts else "")
    if logs.basis is not Basis.EXIT or not ends:
        return "a rank"
    if ends[0].local_rank is not None:
        return f"local rank {ends[0].local_rank} of a host"
    return "a process" + (f" on host {ends[0].host}" if ends[0].host else "")


def _unnamed(conclusion: Conclusion) -> list[str]:
    return [] if conclusion.verdict.culprits else ["The logs do not prove which rank it was."]


def _out_of_memory(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    hosts = [fact.host for fact in logs.facts if isinstance(fact, Notice | Exit) and fact.host]
    summary = f"the job ran out of memory{f' on {name_hosts(hosts)}' if hosts else ''}"
    if culprits := conclusion.verdict.culprits:
        summary += f", and {name_ranks(culprits)} was killed"
    evidence = "SLURM reports the kill. The process that is killed need not have used the most."
    advice = "Ask for more memory (--mem), or use fewer loader workers or smaller batches."
    return Explanation(summary, [evidence], [advice])


def _error(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    error = next(fact for fact in logs.facts if isinstance(fact, Error))
    line = telling_frame(error.stack)
    where = f", at {place_text(line)}" if line else ""
    summary = f"{_who(conclusion, logs)} raised {error.message.rstrip('.')}{where}"
    advice = "Fix that error."
    if conclusion.verdict.waiting:
        advice += " The other ranks' errors follow from it."
    return Explanation(summary, [*_unnamed(conclusion), *_waits(conclusion)], [advice])


def _exit(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    who, evidence = _who(conclusion, logs), [*_unnamed(conclusion), *_waits(conclusion)]
    if not isinstance(end := logs.facts[0], Exit):
        evidence.append("torchrun's summary lists every rank but that one, so it had no error.")
        advice = "Give every rank the same number of batches, and no early way out of the loop."
        return Explanation(f"{who} finished while the others still needed it", evidence, [advice])
    advice = "Look for the place where the program exits. The log has no traceback of it."
    if end.reporter is Reporter.ABORT:
        summary = f"{who} called MPI_Abort"
    elif end.code is None:
        summary = f"{who} exited before the others had finished"
    elif end.code > 0 or -end.code not in signal.valid_signals():
        summary = f"{who} exited with code {end.code}"
    else:
        names = (each.name for each in signal.Signals if each == -end.code)
        summary = f"{who} was killed by {next(names, f'signal {-end.code}')}"
        advice = "Set PYTHONFAULTHANDLER=1, so that the next such crash prints its stack."
    if end.code == -signal.SIGKILL:
        advice = _LOOK_FOR_MEMORY
    return Explanation(summary, evidence, [advice])


def _calls_differ(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    versions = conclusion.verdict.versions
    call = next(iter(versions.values()))
    evidence = [f"That was call #{call.seq} on communicator {call.comm}."]
    if lines := {rank: place_text(c.site) for rank, c in sorted(versions.items()) if c.site}:
        evidence[0] += f" {capitalised(describe_disagreement(lines, 'made it at'))}."
    if not conclusion.verdict.culprits:
        evidence.append("Too few ranks have told of that call to say which side is the odd one.")
    advice = [_SAME_CALLS]
    if {c.op for c in versions.values()} == {"bcast", "allreduce"} and not lines:
        advice.append(
            "Under PyTorch's DDP, a likely cause is a forward pass on only some ranks, as for "
            "validation: it broadcasts the buffers while the others reduce their gradients."
        )
    return Explanation(describe_disagreement(call_views(versions), "called"), evidence, advice)


def _library_saw_mismatch(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    evidence = "The rank that noticed need not be the one that differs, and the log shows no more."
    return Explanation("the ranks disagree on a call or a tensor's size", [evidence], [_SAME_CALLS])


def _behind(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    verdict, culprit = conclusion.verdict, conclusion.culprit
    call = call_text(CallRecord.of(verdict.call)) if verdict.call else "the others' call"
    evidence = _waits(conclusion)
    for last in culprit.recent[-1:]:
        where = f", at {place_text(last.site)}" if last.site else ""
        made = call_text(CallRecord.of(last))
        evidence.append(f"The last call of rank {culprit.rank} was {made}{where}.")
    evidence.append("Nothing shows what it did instead, or whether it was stuck or only slow.")
    return Explanation(f"{_who(conclusion, logs)} never made {call}", evidence, [_late(conclusion)])


def _late(conclusion: Conclusion) -> str:
    return (
        f"Find what {name_ranks(conclusion.verdict.culprits)} did before that call, such as "
        "loading data, validating or saving. If that may take so long, raise the timeout."
    )


def _other_calls(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    ops = {n: rank.waits[0].op for n, rank in conclusion.job.ranks.items() if rank.waits}
    evidence = _waits(conclusion, ops)
    summary = "ranks waited for each other in different groups"
    if not logs.evidence.dumps:
        summary = describe_disagreement(ops, "waited in")
        evidence.append("The log cannot prove that the calls were in the same group.")
    return Explanation(summary, evidence, [_SAME_CALLS])


def _horovod(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    warning = next(fact for fact in logs.facts if isinstance(fact, StallWarning))
    tensors = first_few((name for name, _ in warning.tensors), 3)
    evidence = [
        f"Horovod warned of it after {warning.seconds} s, and no progress follows in the log. "
        "Rank 0 prints all such warnings, whoever is late."
    ]
    if conclusion.verdict.cause is Cause.STALLED:
        summary = f"{_who(conclusion, logs)} never submitted {tensors}"
        return Explanation(summary, evidence, [_late(conclusion)])
    if conclusion.verdict.cause is Cause.MISMATCH:
        summary = f"{_who(conclusion, logs)} submitted other tensors than the rest: {tensors}"
        return Explanation(summary, evidence, [_SAME_CALLS])
    summary = f"only some ranks submitted {tensors}, and no one rank is known to lack them all"
    return Explanation(summary, evidence, [_GIVE_ALL_LOGS])


def _silence(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    evidence, size = _waits(conclusion), conclusion.job.size
    what = "line or dump" if logs.evidence.dumps else "line"
    if conclusion.verdict.culprits:
        evidence.append(
            f"Rank {logs.silent[0]} probably never made that call. Nothing shows where it was, or "
            f"whether it was stuck, slow or dead. The files show {size} ranks. {_GIVE_ALL_LOGS}"
        )
        summary = f"the others waited, and there is no {what} from rank {logs.silent[0]} about it"
        return Explanation(summary, evidence, [_late(conclusion)])
    if not conclusion.verdict.waiting:
        evidence.append("Their lines have no tag such as [rank2]:, and no launcher's label.")
        return Explanation("ranks gave up waiting, and the log does not say which", evidence, [])
    if not logs.size_is_known:
        evidence.append("The logs do not say how many ranks there were, so more may be silent.")
    elif len(logs.silent) > 1:
        evidence.append(
            "The launcher ends all ranks when the first gives up, so some of the silent ones may "
            "have been waiting too."
        )
    elif not logs.silent:
        evidence.append(
            "If they made the same call, no rank's Python was late. A GPU that is stuck in an "
            "earlier kernel looks just like a fault of the network here."
        )
        return Explanation("every rank waited, and the log does not show for what", evidence, [])
    summary = f"{name_ranks(conclusion.verdict.waiting)} waited"
    if logs.silent:
        summary += f", and there is no {what} from {name_ranks(logs.silent)} about it"
    return Explanation(summary, evidence, [_GIVE_ALL_LOGS])


def _host_lost(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    hosts = [fact.host for fact in logs.facts if isinstance(fact, Notice) and fact.host]
    summary = (
        f"the job lost {name_hosts(hosts) if hosts else 'a host, which the log does not name'}"
    )
    advice = "Start the job again without it (--exclude), and tell the cluster's administrators."
    return Explanation(summary, _waits(conclusion), [advice])


def _cancelled(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    reason = next((fact.detail for fact in logs.facts if isinstance(fact, Notice)), "")
    summary = _WHY_CANCELLED.get(reason, "a signal from outside ended the job")
    evidence = "No rank had failed before that. A hang that no timeout ends leaves the same log."
    progress = [f"{file}:{line}" for file, line in logs.evidence.last_progress.items() if line]
    advice = [f"Check when the job last made progress, near {place}." for place in progress[:1]]
    return Explanation(summary, [evidence], advice)


def _no_cause(conclusion: Conclusion, logs: FromLogs) -> Explanation:
    if any(isinstance(fact, Error) for fact in logs.facts):
        summary = "ranks lost their connection to a peer, and the logs do not show why"
        evidence = [*_waits(conclusion), "Such an error follows from another rank's end."]
    else:
        summary = "the job failed, and the logs do not show why"
        evidence = ["The first process to exit may only have given up waiting for another."]
    return Explanation(summary, evidence, [_GIVE_ALL_LOGS])


_EXPLAINERS: dict[Basis, Callable[[Conclusion, FromLogs], Explanation]] = {
    Basis.OUT_OF_MEMORY: _out_of_memory,
    Basis.ERROR: _error,
    Basis.EXIT: _exit,
    Basis.CALLS_DIFFER: _calls_differ,
    Basis.LIBRARY_SAW_MISMATCH: _library_saw_mismatch,
    Basis.BEHIND: _behind,
    Basis.OTHER_CALLS: _other_calls,
    Basis.HOROVOD: _horovod,
    Basis.SILENCE: _silence,
    Basis.HOST_LOST: _host_lost,
    Basis.CANCELLED: _cancelled,
    Basis.NO_CAUSE: _no_cause,
}
