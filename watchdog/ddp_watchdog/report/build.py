"""Makes the report from a verdict and the evidence behind it."""

from collections import defaultdict
from dataclasses import asdict
from datetime import datetime
from functools import lru_cache, partial

from ddp_watchdog.diagnosis.flow import measure_flow
from ddp_watchdog.diagnosis.from_stacks import find_blockages
from ddp_watchdog.diagnosis.wait_graph import WaitGraph
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, RankSnapshot, Stack
from ddp_watchdog.model.frames import is_ours, source_line, telling_frame, without_interception
from ddp_watchdog.model.host_evidence import Sample
from ddp_watchdog.model.log import probe
from ddp_watchdog.report import record
from ddp_watchdog.report.explain.causes import bare_explanation, explain
from ddp_watchdog.report.explain.waits import wait_of_rank
from ddp_watchdog.report.symbols import with_symbols

_RECENT_CALLS = 12
_RECENT_CALLS_IF_LARGE = 3
_LARGE_JOB = 256
_MOST_QUOTES = 5
_NO_SAMPLE = Sample()


def build_report(conclusion: Conclusion) -> record.Report:
    if not conclusion.logs:
        conclusion = probe(partial(with_symbols, conclusion), conclusion)
    verdict = conclusion.verdict
    job = conclusion.job
    hosts = sorted(conclusion.evidence.hosts, key=lambda host: min(host.job.ranks, default=0))
    now: dict[str, float] = defaultdict(float)  # each host has its own clock
    for rank in job.ranks.values():
        now[rank.host] = max([now[rank.host], *(c.ended or c.started for c in rank.recent[-1:])])
    report = record.Report(
        cause=verdict.cause,
        culprits=list(verdict.culprits),
        waiting=list(verdict.waiting),
        collective=record.CallRecord.of(verdict.call) if verdict.call else None,
        **asdict(probe(lambda: explain(conclusion), bare_explanation(verdict))),
        waited_s=round(conclusion.waited_s, 1),
        wait_for=[record.WaitRecord(*edge) for edge in WaitGraph(job).edges()],
        attempt=hosts[0].attempt if hosts else "",
        time=datetime.now().astimezone().isoformat(timespec="milliseconds"),
        job_id=next(filter(None, (h.facts.variables.get("SLURM_JOB_ID") for h in hosts)), None),
        program=next(filter(None, (host.facts.program for host in hosts)), None),
        transport=_transport_record(conclusion),
        hosts=[host.facts for host in hosts if host.facts.name],
        ranks=[
            _rank_record(conclusion, rank, now[conclusion.rank(rank).host])
            for rank in sorted({*job.ranks, *job.mute})
        ],
    )
    if logs := conclusion.logs:
        quotes = [*dict.fromkeys(fact.quote for fact in logs.facts)]
        report.quotes = quotes[:_MOST_QUOTES]
        report.time = logs.evidence.time
        report.job_id = logs.evidence.job_id
        report.program = logs.evidence.program
    return report


def _transport_record(conclusion: Conclusion) -> record.TransportRecord:
    flow = measure_flow(conclusion.evidence)
    blockages = find_blockages(conclusion.evidence) if conclusion.stacks_only else flow.blockages
    return record.TransportRecord(
        **vars(conclusion.evidence.route),
        blocked=tuple(
            record.BlockedRecord(b.sender, b.receiver, **vars(b.connection)) for b in blockages
        ),
        ports=tuple(record.PortRecord(**vars(port), host=host) for host, port in flow.ports),
    )


def _rank_record(conclusion: Conclusion, rank: int, now: float) -> record.RankRecord:
    seen = conclusion.rank(rank)
    sample = conclusion.evidence.samples.get(rank, _NO_SAMPLE)
    unexpected = seen.failure and seen.failure.kind == "exception"
    most = _RECENT_CALLS if len(conclusion.job.ranks) <= _LARGE_JOB else _RECENT_CALLS_IF_LARGE
    calls = list(seen.recent[-most:])
    odd_call = conclusion.verdict.versions.get(rank)
    if odd_call and all(_identity(call) != _identity(odd_call) for call in calls):
        calls.insert(0, odd_call)
    awaited = _awaited_calls(seen)
    return record.RankRecord(
        rank=rank,
        host=seen.host,
        pid=seen.pid,
        step=seen.step,
        stack=frame_records(conclusion.stack(rank), bool(seen.waits), not conclusion.logs),
        stack_note=sample.note,
        native=sample.native,
        polling=sample.transports,
        failure=seen.failure.kind if seen.failure else None,
        traceback=seen.failure.traceback if seen.failure and unexpected else "",
        children=tuple(
            record.ChildRecord(
                pid, frame_records(stack), record.WaitsOn.of(sample.children_wait_on.get(pid))
            )
            for pid, stack in sample.children.items()
        ),
        calls=tuple(_call_record(call, awaited, now) for call in calls),
        waits_on=record.WaitsOn.of(wait_of_rank(conclusion, rank)),
    )


def _awaited_calls(seen: RankSnapshot) -> list[Call]:
    """Return the journal's record of each call that the rank waits for.

    A non-blocking call has returned by then, so its record has an end. A rank that only polls for
    it, as under PyTorch's DDP, has a wait with no start time, which is matched by its number.
    """
    latest = {(call.comm, call.op, call.seq, call.peer): call for call in seen.recent}
    awaited = []
    for wait in seen.waits:
        is_polled = not wait.started and wait.seq > 0
        issued = latest.get((wait.comm, wait.op, wait.seq, wait.peer))
        awaited.append(issued if is_polled and issued else wait)
    return awaited


def _call_record(call: Call, awaited: list[Call], now: float) -> record.CallRecord:
    made = record.CallRecord.of(call)
    if call.started:
        made.started_s = round(call.started - now, 6)
        made.ended_s = round((call.ended or call.started) - now, 6)
    if _identity(call) in map(_identity, awaited):
        made.ended_s = None
    return made


def _identity(call: Call) -> object:
    """A call from a log or a dump has no time."""
    return call.started or (call.comm, call.op, call.seq)


@lru_cache(maxsize=256)  # most ranks have the same stack
def frame_records(
    stack: Stack, in_a_call: bool = False, reads_source: bool = True
) -> tuple[record.FrameRecord, ...]:
    """Make a stack's records, with our own frames marked as internal.

    The frame that a verdict would name is never internal, even if it is ours, as in the trainer.
    The files that a log names are not read, since they may have changed, or be anybody's.
    """
    stack = without_interception(stack)
    named = None if in_a_call else telling_frame(stack)
    return tuple(
        record.FrameRecord(
            f.file,
            f.line,
            f.function,
            source=probe(partial(source_line, f), "") if reads_source else "",
            internal=is_ours(f) and f != named,
        )
        for f in stack
    )
