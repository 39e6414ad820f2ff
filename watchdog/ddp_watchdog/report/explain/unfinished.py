"""Explains a rank that began a call, did not wait for it, and left."""

from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import ANY, Call, Kind, RankSnapshot
from ddp_watchdog.model.frames import place_text
from ddp_watchdog.report.explain.common import Explanation, lost_connections, waiters


def left_with_a_call_under_way(conclusion: Conclusion) -> Explanation | None:
    """None unless a rank lost its connection in a call of which the culprit had begun its side."""
    culprit, call = conclusion.culprit, conclusion.verdict.call
    if not call or not (lost := lost_connections(conclusion)) or not (own := _side(culprit, call)):
        return None
    where = f" at {place_text(own.site)}" if own.site else ""
    return Explanation(
        f"rank {culprit.rank} exited before its {own.op}{where} was done, on host {culprit.host}.",
        [*waiters(conclusion), *lost],
        ["Call wait() on what isend, irecv or async_op=True returns, before the rank ends."],
    )


def _side(rank: RankSnapshot, call: Call) -> Call | None:
    def pairs(own: Call) -> bool:
        if call.collective:
            return own.collective and own.seq == call.seq
        opposite = {own.kind, call.kind} == {Kind.SEND, Kind.RECEIVE} and own.tag == call.tag
        return opposite and (own.seq == call.seq or ANY in (own.peer, call.peer))

    return next(
        (own for own in reversed(rank.recent) if own.comm == call.comm and pairs(own)), None
    )
