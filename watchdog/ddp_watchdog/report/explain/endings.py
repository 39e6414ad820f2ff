"""Explains a job in which a rank ended."""

import os
import signal

from ddp_watchdog.diagnosis.deaths import before_the_end
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import (
    Call,
    Kind,
)
from ddp_watchdog.model.frames import place_text
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.explain.common import (
    Explanation,
    happened,
    line_or,
    lost_connections,
    waiters,
    waiting_line,
)
from ddp_watchdog.report.phrases import (
    capitalised,
    name_hosts,
    name_ranks,
)

_NOTABLE_WAIT_S = 3.0
MORE_MEMORY = "Ask for more memory, or lower the batch size or the ranks on each host."


def crashed(conclusion: Conclusion) -> Explanation:
    culprit, opening = conclusion.culprit, happened(conclusion, "crashed")
    if culprit.failure is None:
        return _died_silently(conclusion, opening)
    headline, *rest = culprit.failure.message.splitlines() or [""]
    evidence = waiters(conclusion)
    if culprit.noted and culprit.noted.stack == culprit.failure.stack:
        line = waiting_line(conclusion, culprit.rank)
        evidence.append(
            "That error ended one of its threads, and the rank made no call afterwards."
            if culprit.noted.kind == "thread"
            else "It went on to an except or finally block, and made a call there that the other "
            f"ranks did not make{f', at {place_text(line)}' if line else ''}."
        )
    if culprit.failure.kind == "refusal" and rest:
        return Explanation(f"{opening}: {headline}", evidence, rest)
    advice = [f"Fix the error at {line_or(conclusion, 'the end of the traceback')}."]
    if culprit.failure.kind == "signal":
        advice = [f"Look at the native code that {line_or(conclusion, 'the rank')} calls."]
        if any(call.kind is Kind.RECEIVE for call in (*culprit.waits, *culprit.recent[-1:])):
            advice.append(
                "Its last call was a receive. MPI may write past a buffer that is too small for "
                "the message, and irecv's own holds 32 KiB: give a larger one, or use recv."
            )
    elif "truncat" in headline.lower() and "MPI" in headline:
        advice = [
            f"The message was larger than the buffer at {line_or(conclusion, 'the receive')}. Give "
            "a larger one. For a Python object, use recv in place of irecv, which holds 32 KiB."
        ]
    elif "DataLoader worker" in headline and "signal: Bus error" in headline:
        advice = [f"Give {culprit.host} more room in /dev/shm, or use fewer loader workers."]
    elif "DataLoader worker" in headline and "signal: Killed" in headline:
        advice = [
            f"Look for the out-of-memory killer in `dmesg` on {culprit.host}. If it took the "
            "worker, ask for more memory, or use fewer loader workers."
        ]
    elif "DataLoader worker" in headline and "exited unexpectedly" in headline:
        advice.append(
            "A worker that is spawned, not forked, runs the script again. Put the training under "
            "`if __name__ == '__main__':`."
        )
    return Explanation(f"{opening}: {headline}", evidence, advice)


def _died_silently(conclusion: Conclusion, opening: str) -> Explanation:
    rank, status = conclusion.culprit, conclusion.culprit.exit_status
    how = "by SIGKILL, or by a direct exit such as os._exit or MPI_Abort"
    advice = f"Look for the out-of-memory killer in `dmesg` on {rank.host}."
    if rank.out_of_memory:
        how, advice = f"by the out-of-memory killer on {rank.host}", MORE_MEMORY
    elif rank.host in conclusion.job.out_of_memory:  # that kill may have been another job's
        how = f"unannounced, and the out-of-memory killer struck on {rank.host} during the job"
        advice = MORE_MEMORY
    elif rank.exit_code is not None and (inside := rank.waits[:1]):
        how = f"inside {inside[0].op} with code {rank.exit_code}, as MPI does on an error"
        advice = "Read MPI's own message in the job's output, and check that call's arguments."
    elif rank.exit_code is not None:
        how = f"by a direct exit with code {rank.exit_code}, such as os._exit or MPI_Abort"
        advice = "Read the rank's last output, and look for such a call in what it ran."
    elif status is not None:
        how = f"by signal {os.WTERMSIG(status)} ({signal.strsignal(os.WTERMSIG(status))})"
        if os.WTERMSIG(status) != signal.SIGKILL:
            advice = "Find what sends that signal: a limit, a timer, a script or the scheduler."
    silent = f"Rank {rank.rank} (pid {rank.pid}) raised no exception. It was ended {how}."
    last = next((call for call in rank.recent[-1:] if not rank.waits), None)
    after = f" Its last call was at {place_text(last.site)}." if last and last.site else ""
    return Explanation(f"{opening}.{after}", [*waiters(conclusion), silent], [advice])


def _held_up_at_the_end(conclusion: Conclusion) -> list[str]:
    """For a job ended from outside. It is no verdict: the wait had not yet reached its limit."""
    silent_s = min((t.silent_before_end_s for t in conclusion.evidence.hosts), default=0.0)
    job = before_the_end(conclusion.job)
    if silent_s < _NOTABLE_WAIT_S or (verdict := explain_silence(job)).cause is not Cause.STALLED:
        return []
    late = happened(
        Conclusion(job, verdict, silent_s, conclusion.evidence), "was late", "were late"
    )
    return [f"No call had completed for {silent_s:.0f} s, and {late}."]


def cancelled(conclusion: Conclusion) -> Explanation:
    told = [rank for rank in conclusion.job.ranks.values() if rank.cancelled_by]
    evidence = f"{capitalised(name_ranks(r.rank for r in told))} got {told[0].cancelled_by}."
    if unseen := conclusion.job.unseen:
        evidence += f" Nothing was heard of {name_ranks(unseen)}, where it may have failed first."
    advice = "If you did not cancel it, check the job's time limit and the launcher's output."
    return Explanation(
        "the job was cancelled from outside.",
        [evidence, *_held_up_at_the_end(conclusion)],
        [advice],
    )


def undecided(conclusion: Conclusion) -> Explanation:
    job, evidence, call = conclusion.job, waiters(conclusion), conclusion.verdict.call
    summary = "the evidence singles out no rank"
    dead = [rank for rank in job.ranks.values() if rank.died_silently]
    if short := [rank for rank in dead if rank.out_of_memory or rank.host in job.out_of_memory]:
        summary = f"the out-of-memory killer struck on {name_hosts(r.host for r in short)}"
        evidence.append(f"{capitalised(name_ranks(r.rank for r in dead))} died together.")
        advice = MORE_MEMORY
    elif dead:
        evidence.append(
            f"{capitalised(name_ranks(r.rank for r in dead))} died on "
            f"{name_hosts(r.host for r in dead)}, in no known order, and none recorded why."
        )
        evidence += _held_up_at_the_end(conclusion)
        advice = "Check the launcher's output, the scheduler's log and `dmesg`."
    elif job.unseen:
        evidence.append(
            f"There is no journal here for {name_ranks(job.unseen)}: "
            "not yet started, or on a host that does not share the run folder."
        )
        advice = "Copy the run folder of each host to one place, and give them all to `ddp report`."
    elif call and call.kind < Kind.SHARED and not call.op.startswith("file_"):
        return _all_in_one_call(conclusion, call)
    else:
        evidence.append("Some ranks are in calls whose partners are not recorded.")
        advice = "Compare the stacks below: every rank must reach the same fence or file call."
    return Explanation(f"undecided: {summary}.", evidence, [advice])


def _all_in_one_call(conclusion: Conclusion, call: Call) -> Explanation:
    lost, waiting = lost_connections(conclusion), conclusion.verdict.waiting
    line = waiting_line(conclusion, waiting[0]) if waiting else call.site
    where = f" at {place_text(line)}" if line else ""
    outcome = "failed" if lost else "does not finish"
    return Explanation(
        f"undecided: no rank was late for the {call.op}{where}, but it {outcome}.",
        [*waiters(conclusion), *lost, "Nothing shows a fault of the network."],
        ["Compare the ranks' stacks, and the counts and shapes that each passes to that call."],
    )
