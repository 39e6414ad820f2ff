"""Says what a late rank waits for, through its children, and what to do about it."""

from ddp_watchdog.diagnosis.wait_graph import waits_for_its_gpu
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.frames import place_text, telling_frame, without_interception
from ddp_watchdog.model.gpu_kinds import CUDA, GPU_KINDS
from ddp_watchdog.model.host_evidence import Sample, Wait
from ddp_watchdog.model.verdict import Cause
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
    "gpu": "Check `{gpu.tool}` and `dmesg` on {host}. To find a kernel that never ends, run with "
    "{gpu.blocking_launches}.",
}


def wait_of_rank(conclusion: Conclusion, rank: int) -> Wait | None:
    """None for a rank that is busy, or that waits for other ranks."""
    seen, sample = conclusion.rank(rank), conclusion.evidence.samples.get(rank, Sample())
    for_gpu = Wait("gpu", next((s for s in sample.native if native.waits_for_gpu([s])), "the GPU"))
    if conclusion.verdict.cause is Cause.STALLED and waits_for_its_gpu(conclusion.job, seen):
        return for_gpu  # also if NCCL has since aborted the rank
    if not seen.alive or seen.failure or any(call.main for call in seen.waits):
        return None
    # CUDA spins while it waits, so such a rank looks busy.
    if seen.waits_for_gpu or native.waits_for_gpu(sample.native):
        return for_gpu
    activity = conclusion.evidence.activity(rank)
    return None if activity and activity.busy else sample.waits_on


def chain(conclusion: Conclusion, rank: int) -> list[Wait]:
    """The rank's wait, then that of the child which it waits for, and so on."""
    of_children = dict(conclusion.evidence.samples.get(rank, Sample()).children_wait_on)
    waits, wait = [], wait_of_rank(conclusion, rank)
    while wait:
        waits.append(wait)
        wait = of_children.pop(wait.pid, None)
    return waits


def chain_text(conclusion: Conclusion, rank: int) -> str:
    """As in `waits for its loader worker 2 (pid 850), which waits for the file ...`."""
    waits = chain(conclusion, rank)
    phrases = [f"sleeps {w.detail}" if w.kind == "sleep" else f"waits for {w}" for w in waits]
    host = conclusion.rank(rank).host
    holders = [
        f"; that is rank {other.rank}"
        for other in conclusion.job.ranks.values()
        if waits and (other.host, other.pid) == (host, waits[-1].pid)
    ]
    return ", which ".join(phrases) + "".join(holders)


def wait_sentence(conclusion: Conclusion) -> str:
    """To follow a summary. Empty if the culprit's wait is not known."""
    rank = conclusion.culprit.rank
    subject = "It" if len(conclusion.verdict.culprits) == 1 else f"Rank {rank}"
    return f" {subject} {text}." if (text := chain_text(conclusion, rank)) else ""


def wait_advice(conclusion: Conclusion) -> str:
    """About the last link of the chain."""
    culprit = conclusion.culprit
    line = line_or(conclusion, f"rank {culprit.rank}")
    if not (waits := chain(conclusion, culprit.rank)):
        return f"Find what {line} is waiting for on {culprit.host}."
    children, opening = conclusion.evidence.samples.get(culprit.rank, Sample()).children, ""
    for wait in waits:
        if frame := telling_frame(without_interception(children.get(wait.pid, ()))):
            line = place_text(frame)
            opening = f"Its worker (pid {wait.pid}) is blocked at {line}. "
    gpu = GPU_KINDS.get(conclusion.evidence.route.gpu, CUDA)
    advice = _ADVICE[waits[-1].kind]
    return opening + advice.format(wait=waits[-1], line=line, host=culprit.host, gpu=gpu)
