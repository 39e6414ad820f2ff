"""The trainer's optimizer over MPI, which spares the network and does not leave it idle."""

from torch import nn

from ddp.comm.group import Group
from ddp.sync.sharded import ShardedOptimizer
from ddp.sync.shards import Piece


class HostShardedOptimizer(ShardedOptimizer):
    """Each host makes the whole update, so that no weights cross the network."""

    _updated_early: frozenset[int] = frozenset()  # ids of parameters

    def _find_sharers(self) -> Group:
        world = self._world
        if len(world.hosts) == 1:
            return world
        neighbours = next(ranks for ranks in world.hosts if world.rank in ranks)
        return world.subgroup(f"optimizer {self._number}, host of {neighbours[0]}", neighbours)

    def update_early(self, parameters: list[nn.Parameter]) -> None:
        """The part of the next `step` that is for these. For `Reducer.beside_last_bucket`.

        The learning rate must be set by now, and nothing may clip their gradients afterwards.
        """
        for block in self._blocks:
            block.reclaim_parameters()
        ready = frozenset(map(id, parameters))
        self._update([p for b in self._blocks for p in b.pieces if id(p.parameter) in ready])
        self._updated_early = ready

    def _update(self, pieces: list[Piece]) -> None:
        done, self._updated_early = self._updated_early, frozenset()
        super()._update([piece for piece in pieces if id(piece.parameter) not in done])
