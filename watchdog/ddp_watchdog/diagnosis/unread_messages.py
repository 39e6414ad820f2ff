"""Finds the message that was sent in place of one that a rank waits for."""

from typing import NamedTuple

from ddp_watchdog.model.evidence import ANY, Call, JobSnapshot, Kind, RankSnapshot, Traffic
from ddp_watchdog.model.verdict import Cause, Verdict

_MOST_RECEIVERS = 8


class NearMiss(NamedTuple):
    """A receive that no message matches, and a message that nobody has received."""

    receiver: int
    wanted: Call
    sender: int
    sent: Call

    @property
    def has_another_sender(self) -> bool:
        """Whether the message is not from the awaited rank, and so may be meant for later."""
        return self.wanted.peer not in (ANY, self.sender)


def with_near_miss(verdict: Verdict, job: JobSnapshot) -> Verdict:
    """Turn an early exit into a mismatch, if the rank did send, but not as its receiver expects."""
    left = (job.ranks[number] for number in verdict.culprits if number in job.ranks)
    if verdict.cause is not Cause.EXITED or any(r.noted and r.noted.is_exit for r in left):
        return verdict
    if not (miss := find_near_miss(job)) or miss.has_another_sender:
        return verdict
    # One that still waits in a send to a rank that has left may have meant to send here next.
    if miss.sender not in verdict.culprits:
        return verdict
    culprits = tuple(sorted({miss.sender, miss.receiver}))
    wanted = miss.wanted
    senders = job.members(wanted.comm) if wanted.peer == ANY else [wanted.peer]
    others = (job.ranks.get(number) for number in senders if number != miss.receiver)
    may_send_itself = wanted.peer == ANY and job.ranks[miss.receiver].may_move_on
    is_final = all(r and r.finalising for r in others) and not (wanted.either or may_send_itself)
    return Verdict(Cause.MISMATCH, culprits, verdict.waiting, wanted, unbreakable=is_final)


def find_near_miss(job: JobSnapshot) -> NearMiss | None:
    """Find an unreceived message that nearly fits a waiting receive, in a job that is stuck."""
    receives = [
        (rank, call)
        for rank in job.ranks.values()
        for call in rank.waits
        if call.kind is Kind.RECEIVE and call.main
    ]
    misses = [miss for pair in receives[:_MOST_RECEIVERS] if (miss := _near_miss(job, *pair))]
    return min(misses, key=lambda miss: miss.has_another_sender, default=None)


def _near_miss(job: JobSnapshot, receiver: RankSnapshot, wanted: Call) -> NearMiss | None:
    unread = _unread(job, receiver)
    found = [(number, sent) for number, sent in unread if wanted.peer in (ANY, number)]
    if any(_fits(sent, wanted) for _, sent in found):
        return None
    if not found and (sender := job.ranks.get(wanted.peer)):
        # A rank that has not finished may yet take a message that looks misdirected.
        peers = {call.peer for call in sender.recent if call.kind is Kind.SEND}
        finished = [job.ranks[n] for n in peers & job.ranks.keys() if job.ranks[n].finalising]
        elsewhere = [
            each for rank in finished for each in _unread(job, rank) if each[0] == sender.rank
        ]
        found = [(number, sent) for number, sent in (*elsewhere, *unread) if _fits(sent, wanted)]
    return NearMiss(receiver.rank, wanted, *found[0]) if found else None


def _fits(sent: Call, receive: Call) -> bool:
    return sent.comm == receive.comm and receive.tag in (ANY, sent.tag)


def unread_counts(job: JobSnapshot, receiver: RankSnapshot) -> dict[int, int]:
    """Count the messages that the receiver has not taken, by sender.

    A receive from any source cannot be credited to one sender, so it is set against the totals.
    """
    sent = {n: rank.traffic.get(receiver.rank, Traffic()).sent for n, rank in job.ranks.items()}
    received = {peer: each.received for peer, each in receiver.traffic.items()}
    from_anyone = received.get(ANY, 0)
    in_all = sum(sent.values()) - sum(received.values())
    left = {number: count - received.get(number, 0) for number, count in sent.items()}
    if from_anyone:
        left = {
            n: count - from_anyone if job.unseen else min(count, in_all)
            for n, count in left.items()
        }
    return {number: count for number, count in left.items() if count > 0}


def _unread(job: JobSnapshot, receiver: RankSnapshot) -> list[tuple[int, Call]]:
    """List the recorded messages that the receiver has not taken, each with its sender."""
    return [
        (number, sent)
        for number, count in unread_counts(job, receiver).items()
        for sent in _unaccounted(job.ranks[number], receiver)[-count:]
    ]


def _unaccounted(sender: RankSnapshot, receiver: RankSnapshot) -> list[Call]:
    """The sends on record that no finished receive on record can have taken."""
    sends: dict[int, Call] = {}
    for call in sender.recent:
        if call.kind is Kind.SEND and call.peer == receiver.rank:
            sends.setdefault(call.seq, call)
    waiting = {(call.peer, call.seq) for call in receiver.waits if call.kind is Kind.RECEIVE}
    receives = {
        (call.peer, call.seq): call
        for call in receiver.recent
        if call.kind is Kind.RECEIVE and call.peer in (sender.rank, ANY)
        if (call.peer, call.seq) not in waiting
    }
    for receive in sorted(receives.values(), key=lambda call: call.tag == ANY):
        taken = (seq for seq in sorted(sends) if _fits(sends[seq], receive))
        sends.pop(next(taken, 0), None)
    return [sends[seq] for seq in sorted(sends)]
