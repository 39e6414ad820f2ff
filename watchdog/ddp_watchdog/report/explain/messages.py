"""Says what was sent in place of a message that a rank waits for."""

from ddp_watchdog.diagnosis.unread_messages import NearMiss, unread_counts
from ddp_watchdog.model.evidence import ANY, Call, JobSnapshot, Kind, Traffic
from ddp_watchdog.report.explain.sides import Side, at_line, line_of
from ddp_watchdog.report.phrases import counted, listed


def _at(call: Call) -> str:
    return at_line(line_of(call))


def _differences(miss: NearMiss) -> dict[str, tuple[str, str]]:
    """For each part that differs, the words for the receive and for the send."""
    wanted, sent, found = miss.wanted, miss.sent, {}
    if wanted.tag not in (ANY, sent.tag):
        found["tag"] = f" with tag {wanted.tag}", f" with tag {sent.tag}"
    if wanted.comm != sent.comm:
        found["communicator"] = f" on communicator {wanted.comm}", f" on communicator {sent.comm}"
    if sent.peer != miss.receiver:
        found["destination"] = "", f" to rank {sent.peer}"
    return found


def near_miss_text(miss: NearMiss) -> str:
    """A sentence with no capital and no full stop."""
    wanted, sent = ("".join(words[n] for words in _differences(miss).values()) for n in (0, 1))
    source = "any rank" if miss.wanted.peer == ANY else f"rank {miss.wanted.peer}"
    return (
        f"rank {miss.receiver} waits{_at(miss.wanted)} for a message from {source}{wanted}, "
        f"but rank {miss.sender} sent one{sent}{_at(miss.sent)}"
    )


def near_miss_advice(miss: NearMiss) -> str:
    return (
        f"Check the {listed(_differences(miss)) or 'source'} of the send{_at(miss.sent)} "
        f"and of the receive{_at(miss.wanted)}."
    )


def compare_with_unread(job: JobSnapshot, side: Side) -> list[str]:
    """Advice for a receive whose sender has sent more than was received, by the counts alone."""
    unread = side.call.kind is Kind.RECEIVE and unread_counts(job, side.rank).get(side.call.peer)
    if not unread:
        return []
    if side.rank.traffic.get(ANY, Traffic()).received >= unread:
        return [
            f"An earlier receive from any rank may have taken the message for {side.call_text}. "
            "Give that one a source, or a tag of its own."
        ]
    return [
        f"Rank {side.rank.rank} has not received {counted(unread, 'message')} from rank "
        f"{side.call.peer}. Compare the tag and communicator with those of {side.call_text}."
    ]
