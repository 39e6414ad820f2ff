"""Time the diagnosis of simulated jobs of growing size: python benchmarks/diagnosis_scale.py"""

import time
from collections.abc import Callable

from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.diagnosis.hangs import explain_silence
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Counts, Frame, JobSnapshot, Kind, RankSnapshot
from ddp_watchdog.model.host_evidence import HostEvidence, JobEvidence, Sample
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.text import render

SIZES = (1_000, 10_000, 100_000)
ODD_RANK, GROUP = 777, 8
HISTORY = tuple(Call("allreduce", seq, kind=Kind.COLLECTIVE) for seq in range(1, 9))
NEXT = HISTORY[-1]._replace(seq=9)


def rank_in(rank: int, call: Call | None) -> RankSnapshot:
    counts = {"world": Counts(8, 8), f"split-{rank // GROUP}": Counts()}
    waits = (call,) if call else ()
    if call and call.collective:
        counts[call.comm] = Counts(call.seq, call.seq - 1)
    return RankSnapshot(rank, "n1", counts=counts, waits=waits, recent=HISTORY + waits)


def stall(rank: int, size: int) -> Call | None:
    """The world waits for one small group, which waits for one of its ranks."""
    if rank // GROUP != ODD_RANK // GROUP:
        return NEXT
    return None if rank == ODD_RANK else NEXT._replace(seq=1, comm=f"split-{rank // GROUP}")


def mismatch(rank: int, size: int) -> Call:
    return NEXT._replace(op="bcast") if rank == ODD_RANK else NEXT


def deadlock(rank: int, size: int) -> Call:
    return Call("send", 1, kind=Kind.SEND, peer=(rank + 1) % size, tag=0)


def measure(scenario: Callable[[int, int], Call | None], size: int) -> str:
    groups = {f"split-{n}": range(n * GROUP, (n + 1) * GROUP) for n in range(size // GROUP)}
    job = JobSnapshot(size, {r: rank_in(r, scenario(r, size)) for r in range(size)}, groups)
    lines = (Frame(__file__, line, "train") for line in range(1, 100))
    stacks = [Sample((frame,) * 12) for frame in lines]
    started = time.perf_counter()
    verdict = find_proved_fault(job) or explain_silence(job)
    diagnosed = time.perf_counter()
    samples = {rank: stacks[rank % len(stacks)] for rank in range(size)}
    evidence = JobEvidence([HostEvidence("n1", job, samples=samples)])
    report = build_report(Conclusion(job, verdict, 300, evidence))
    text = render(report)
    return (
        f"{scenario.__name__:9}{size:8,} ranks  diagnosis {diagnosed - started:6.2f} s  "
        f"report {time.perf_counter() - diagnosed:6.2f} s, {len(text.splitlines())} lines  "
        f"{verdict.cause.value} with {len(verdict.culprits):,} blamed"
    )


if __name__ == "__main__":
    for scenario in (stall, mismatch, deadlock):
        for size in SIZES:
            print(measure(scenario, size), flush=True)
