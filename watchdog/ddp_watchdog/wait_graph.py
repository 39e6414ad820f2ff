"""Who waits for whom.

Ranks point to the calls that they wait in, and calls to the ranks that they need. With calls as
nodes the graph grows with the number of ranks, not with its square.
"""

from collections.abc import Iterable

from ddp_watchdog.evidence import Counts, JobSnapshot, RankSnapshot

_CallKey = tuple[str, int]


class WaitGraph:
    def __init__(self, job: JobSnapshot) -> None:
        self.waiting = {
            rank.rank: {(call.comm, call.seq) for call in rank.waits}
            for rank in job.ranks.values()
            if rank.waits and rank.alive and not rank.stopped
        }
        calls = {call for calls in self.waiting.values() for call in calls}
        self._needs = {
            call: [rank.rank for rank in job.ranks.values() if self._holds_up(rank, call)]
            for call in calls
        }

    def _holds_up(self, rank: RankSnapshot, call: _CallKey) -> bool:
        comm, seq = call
        done = rank.counts.get(comm, Counts()).completed >= seq
        return not done and call not in self.waiting.get(rank.rank, ())

    def awaited_by(self, ranks: Iterable[int]) -> set[int]:
        calls = {call for rank in ranks for call in self.waiting.get(rank, ())}
        return {rank for call in calls for rank in self._needs[call]}

    def roots(self) -> list[int]:
        """Ranks that are waited for, and wait for nobody."""
        return sorted(self.awaited_by(self.waiting) - self.waiting.keys())

    def cycle_members(self) -> list[int]:
        """Waiting ranks that remain once the ends of every chain have been peeled away."""
        members = set(self.waiting)
        while True:
            stuck = {call for call, needs in self._needs.items() if not members.isdisjoint(needs)}
            core = {r for r in members & self.awaited_by(members) if self.waiting[r] & stuck}
            if core == members:
                return sorted(members)
            members = core
