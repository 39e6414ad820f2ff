"""Says what a late rank waits for, through its children, and what to do about it."""

from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.frames import place_text, telling_frame, without_interception
from ddp_watchdog.model.host_evidence import Sample, Wait
from ddp_watchdog.report.explain.common import line_or
from ddp_watchdog.system import native

_ADVICE = {
    "socket": "Check why the other end ({wait.detail}) is silent. Give {line} a timeout.",
    "pipe": "Find why nothing passes through the pipe ({wait.detail}).",
    "lock": "Find why the lock ({wait.detail}) is not released.",
    "file": "Check whether {host} can reach {wait}, and read its `dmesg`.",
    "input": "Nobody types or sends the input that {line} waits for. If that is a prompt, give "
    "the answer in an option, a variable or a file instead.",
    "output": "Find why the job's output is not read. Its launcher, a pager or a terminal may be "
    "paused.",
    "child": "Find why {wait} does not finish.",
    "futex": "Find which thread should release what {line} waits for, and whether it has died.",
    "sleep": "Find why {line} sleeps: a loop there may wait for something that never comes.",
    "gpu": "Check `nvidia-smi` and `dmesg` on {host}.",
}


def wait_of_rank(findings: Findings, rank: int) -> Wait | None:
    """None for a rank that is busy, or that waits for other ranks."""
    seen, sample = findings.rank(rank), findings.evidence.samples.get(rank, Sample())
    waits_for_ranks = any(call.main for call in seen.waits) and not seen.gpu_is_behind
    if not seen.alive or seen.failure or waits_for_ranks:
        return None
    # CUDA spins while it waits, so such a rank looks busy.
    if seen.waits_for_gpu or seen.gpu_is_behind or native.waits_for_gpu(sample.native):
        return Wait("gpu", next((s for s in sample.native if native.waits_for_gpu([s])), "CUDA"))
    activity = findings.evidence.activity(rank)
    return None if activity and activity.busy else sample.waits_on


def chain(findings: Findings, rank: int) -> list[Wait]:
    """The rank's wait, then that of the child which it waits for, and so on."""
    of_children = dict(findings.evidence.samples.get(rank, Sample()).children_wait_on)
    waits, wait = [], wait_of_rank(findings, rank)
    while wait:
        waits.append(wait)
        wait = of_children.pop(wait.pid, None)
    return waits


def chain_text(findings: Findings, rank: int) -> str:
    """As in `waits for its loader worker 2 (pid 850), which waits for the file ...`."""
    waits = chain(findings, rank)
    phrases = [f"sleeps {w.detail}" if w.kind == "sleep" else f"waits for {w}" for w in waits]
    host = findings.rank(rank).host
    holders = [
        f"; that is rank {other.rank}"
        for other in findings.job.ranks.values()
        if waits and (other.host, other.pid) == (host, waits[-1].pid)
    ]
    return ", which ".join(phrases) + "".join(holders)


def wait_sentence(findings: Findings) -> str:
    """To follow a summary. Empty if the culprit's wait is not known."""
    rank = findings.culprit.rank
    subject = "It" if len(findings.verdict.culprits) == 1 else f"Rank {rank}"
    return f" {subject} {text}." if (text := chain_text(findings, rank)) else ""


def wait_advice(findings: Findings) -> str:
    """About the last link of the chain."""
    culprit = findings.culprit
    line = line_or(findings, f"rank {culprit.rank}")
    if not (waits := chain(findings, culprit.rank)):
        return f"Find what {line} is waiting for on {culprit.host}."
    children, opening = findings.evidence.samples.get(culprit.rank, Sample()).children, ""
    for wait in waits:
        if frame := telling_frame(without_interception(children.get(wait.pid, ()))):
            line = place_text(frame)
            opening = f"Its worker (pid {wait.pid}) is blocked at {line}. "
    return opening + _ADVICE[waits[-1].kind].format(wait=waits[-1], line=line, host=culprit.host)
