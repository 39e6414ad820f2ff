"""Who waits for whom.

Ranks point to what they wait in, and that to the ranks it needs. Ranks in one collective share a
node, so the graph grows with the number of ranks and not with its square.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from ddp_watchdog.diagnosis.window_locks import find_lock_waits
from ddp_watchdog.model.evidence import (
    ANY,
    BATCHED,
    Call,
    Counts,
    JobSnapshot,
    Kind,
    RankSnapshot,
    Traffic,
)

_Node = tuple[Hashable, ...]


def has_entered(rank: RankSnapshot, call: Call) -> bool:
    counts = rank.counts.get(call.comm)
    return counts.entered >= call.seq if counts else rank.forgot_communicators


def is_answered(job: JobSnapshot, rank: int, call: Call) -> bool:
    """Whether the peer has posted its side of this message, to judge by counts alone."""
    if (peer := job.ranks.get(call.peer)) is None:
        return False
    theirs = peer.traffic.get(rank, Traffic())
    if call.kind is Kind.RECEIVE:
        return theirs.sent >= call.seq
    return theirs.receives_posted + peer.traffic.get(ANY, Traffic()).receives_posted >= call.seq


def is_in_transfer(job: JobSnapshot, rank: int, call: Call) -> bool:
    """Whether the peer is waiting in the other side of this very message."""
    peer = job.ranks.get(call.peer)
    return (
        peer is not None
        and not peer.stopped
        and any(
            {call.kind, other.kind} == {Kind.SEND, Kind.RECEIVE}
            and other.comm == call.comm
            and other.peer in (rank, ANY)
            and (other.tag == call.tag or ANY in (other.tag, call.tag))
            for other in peer.waits
        )
    )


def waits_for_its_gpu(job: JobSnapshot, rank: RankSnapshot) -> bool:
    """Whether the rank's GPU has yet to reach a call that the rank has made, and others wait in.

    A rank that holds the GIL cannot take back its note that the GPU is behind. But then the others
    wait in a call that it has not made.
    """
    calls = (call for other in job.ranks.values() if other is not rank for call in other.waits)
    return rank.gpu_is_behind and any(
        has_entered(rank, call) if call.collective else call.peer == rank.rank for call in calls
    )


class WaitGraph:
    """The waits of one snapshot, and the roots and cycles among them."""

    def __init__(self, job: JobSnapshot) -> None:
        self._job = job
        self._needs: dict[_Node, list[int]] = {}
        self._loose: set[_Node] = set()  # any one of these nodes' ranks might be the one needed
        self.waiters = {
            r.rank: r for r in job.ranks.values() if r.waits and r.alive and not r.stopped
        }
        self._inside = {
            (rank.rank, call.comm, call.seq)
            for rank in self.waiters.values()
            for call in rank.waits
            if call.collective
        }
        self._lock_waits = find_lock_waits(job)
        self._nodes = {
            number: [self._node(number, call) for call in self._blocking(rank)]
            for number, rank in self.waiters.items()
        }
        self.held = {n for n, rank in self.waiters.items() if any(call.main for call in rank.waits)}

    def _blocking(self, rank: RankSnapshot) -> list[Call]:
        """Return the calls that block the rank.

        If its main thread waits, other threads are ignored. Of a Sendrecv, only the unanswered half
        counts. Of a batch, the messages that their peers are done with do not count.
        """
        calls = [call for call in rank.waits if call.main] or list(rank.waits)
        if calls[0].op.startswith("sendrecv"):
            unanswered = [call for call in calls if not is_answered(self._job, rank.rank, call)]
            return unanswered[-1:] or calls  # the receive is last; a small send needs no answer
        return [call for call in calls if not self._is_done_in_batch(rank, call)] or calls

    def _is_done_in_batch(self, rank: RankSnapshot, call: Call) -> bool:
        if call.label != BATCHED or call.collective or not is_answered(self._job, rank.rank, call):
            return False
        peer = self._job.ranks[call.peer]
        return not (peer.waits or peer.stopped or peer.gpu_is_behind)

    def _node(self, rank: int, call: Call) -> _Node:
        if rank in self._lock_waits and call.kind >= Kind.SHARED:
            self._needs[rank, "lock"] = list(self._lock_waits[rank].holders)
            return rank, "lock"
        if call.kind is Kind.SHARED:  # the target of a lock need not do anything to grant it
            call = call._replace(peer=ANY)
        job = self._job
        node = self._key(rank, call)
        if node in self._needs:
            return node
        needs: Iterable[int]
        if call.collective:
            needs = self._missing_from(call)
        elif call.kind is Kind.LOCAL:
            needs = []
        elif call.peer == ANY:
            needs = job.members(call.comm)
        else:
            needs = [] if is_in_transfer(job, rank, call) else [call.peer]
        self._needs[node] = [needed for needed in needs if needed in job.ranks]
        if call.either or (not call.collective and call.peer == ANY):
            self._loose.add(node)
        return node

    @staticmethod
    def _key(rank: int, call: Call) -> _Node:
        if call.collective:
            return call.comm, call.seq, call.either
        if call.peer == ANY:
            return call.comm, call.kind is Kind.LOCAL
        return rank, call.comm, call.peer, call.kind, call.tag

    def _missing_from(self, call: Call) -> list[int]:
        """List the members that hold up this collective."""
        members = [self._job.ranks[r] for r in self._job.members(call.comm) if r in self._job.ranks]
        if absent := [rank.rank for rank in members if not has_entered(rank, call)]:
            return absent
        # All have begun it. One that is stopped in it, or has not come back to wait, holds it up.
        done = Counts(completed=call.seq)
        return [
            rank.rank
            for rank in members
            if rank.counts.get(call.comm, done).completed < call.seq
            and (rank.rank, call.comm, call.seq) not in self._inside
        ]

    def awaited_by(self, ranks: Iterable[int], surely: bool = False) -> set[int]:
        """Return the ranks that these wait for.

        `surely` leaves out waits that any of several can end.
        """
        nodes = {node for rank in ranks for node in self._nodes.get(rank, ())}
        return {
            rank
            for node in (nodes - self._loose if surely else nodes)
            for rank in self._needs[node]
        }

    def roots(self) -> list[int]:
        """List the ranks that are waited for and wait for nobody. Certain waits count first."""
        sure = self.awaited_by(self.waiters, surely=True)
        possible = self.awaited_by(self.waiters)
        # A rank whose only waits are in side threads may have a listener and still be the cause.
        listening = {
            number
            for number, rank in self.waiters.items()
            if number not in self.held
            and all(c.peer == ANY and not c.collective for c in rank.waits)
        }
        free = self._job.ranks.keys() - self.waiters.keys()
        working = {number for number in free if not self._job.ranks[number].finalising}
        tiers = (
            sure & (working | listening),
            sure & free,
            possible & working,
            (self.awaited_by(self.held) & self.waiters.keys()) - self.held,
            possible & listening,
        )
        return sorted(next(filter(None, tiers), ()))

    def finished_peers(self) -> list[int]:
        """List the finished ranks that might have answered a wait which nobody else can answer."""
        return sorted(self.awaited_by(self.waiters) - self.waiters.keys())

    def cycle_members(self) -> list[int]:
        """List the waiting ranks that remain once the ends of every chain have been removed."""
        after: dict[Hashable, list[Hashable]] = {}
        for rank, nodes in self._nodes.items():
            # If a call's partners are unknown, its edges are guesses, and must not close a cycle.
            known = all(call.kind < Kind.SHARED for call in self.waiters[rank].waits)
            after[rank] = list(set(nodes)) if known or rank in self._lock_waits else []
        for node, needs in self._needs.items():
            after[node] = [rank for rank in needs if rank in self.waiters]
        before: dict[Hashable, list[Hashable]] = defaultdict(list)
        for source, targets in after.items():
            for target in targets:
                before[target].append(source)
        outs = Counter({vertex: len(targets) for vertex, targets in after.items()})
        ins = Counter({vertex: len(sources) for vertex, sources in before.items()})
        ends = [vertex for vertex in after if not outs[vertex] or not ins[vertex]]
        peeled = set(ends)
        while ends:
            vertex = ends.pop()
            for neighbours, degrees in ((before[vertex], outs), (after[vertex], ins)):
                for neighbour in neighbours:
                    degrees[neighbour] -= 1
                    if not degrees[neighbour] and neighbour not in peeled:
                        peeled.add(neighbour)
                        ends.append(neighbour)
        return sorted(self.waiters.keys() - peeled)

    def edges(self) -> list[tuple[list[int], list[int]]]:
        """List each wait as the ranks in it and the ranks that it needs, for drawing."""
        inside: dict[_Node, list[int]] = defaultdict(list)
        for rank, nodes in self._nodes.items():
            for node in set(nodes):
                inside[node].append(rank)
        return [(ranks, sorted(set(self._needs[n]) - set(ranks))) for n, ranks in inside.items()]
