"""An optimizer whose work and state are divided between the ranks."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn, optim

from ddp.comm.core.group import Group
from ddp.session import current_session
from ddp.sync import replicas, sharded_state
from ddp.sync.allocator import release_freed_memory
from ddp.sync.join_announcements import SHARDED_STEP, JoinState, announce
from ddp.sync.reducer import Reducer
from ddp.sync.sharded_view import StateView
from ddp.sync.shards import Block, Piece
from ddp_watchdog.model.errors import UsageError

# These treat every element alone, so a slice gets the update that it would get in the whole.
_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.Adagrad,
    optim.Adadelta,
    optim.ASGD,
)
_numbers = itertools.count(1)
by_number: "weakref.WeakValueDictionary[int, ShardedOptimizer]" = weakref.WeakValueDictionary()


class ShardedOptimizer(optim.Optimizer):
    """Each rank updates one slice of a wrapped model, with `optimizer_class(**defaults)`.

    `params` takes parameters or parameter groups, and defaults to all of the model's. With
    `share_weights` a host keeps one copy of the weights, so an edit in place that every rank
    makes is applied once for each rank.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer_class: type[optim.Optimizer],
        share_weights: bool = False,
        *,
        params: Iterable[Any] | None = None,
        **defaults: Any,
    ) -> None:
        if optimizer_class not in _ELEMENTWISE:
            raise UsageError(
                f"{getattr(optimizer_class, '__name__', optimizer_class)} is not known to update "
                "each element alone, so sharding could change its results.\n"
                f"Use it unsharded, or shard one of {', '.join(c.__name__ for c in _ELEMENTWISE)}."
            )
        if not isinstance(model, nn.Module):
            raise UsageError(
                "ShardedOptimizer takes the wrapped model first.\nPass parameters as params=..."
            )
        self._model = model
        self._share = share_weights
        self._number = next(_numbers)
        by_number[self._number] = self
        self._world = current_session().world
        self._sharers = self._find_sharers()
        self._blocks: list[Block] = []
        self._pieces: list[list[Piece]] = []  # for each group, in the group's order
        # The inner optimizer is a plain one, whose parameters are this rank's slices.
        make: Callable[..., optim.Optimizer] = optimizer_class
        self._inner = make([{"params": []}], **defaults)
        self._inner.param_groups.clear()
        super().__init__(model.parameters() if params is None else params, self._inner.defaults)
        # Made again with its groups, because some optimizers prepare their state only then.
        self._inner = make(self._inner.param_groups, **defaults)

    @property
    def state(self) -> Any:
        return StateView(self._inner, self._pieces)

    @state.setter
    def state(self, state: Mapping[torch.Tensor, Any]) -> None:
        entries = {parameter: dict(entry) for parameter, entry in state.items()}
        view = self.state
        view.clear()
        view.update(entries)

    def _find_sharers(self) -> Group:
        """Return the ranks that divide one copy of the work between them."""
        return self._world

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and divide its parameters between the ranks. Collective."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # not ours until it has passed the checks
        parameters = list(dict.fromkeys(group["params"]))
        self._check(parameters)
        kinds: dict[object, list[torch.Tensor]] = {}
        for parameter in parameters:
            # Frozen parameters are kept apart, so that they unbalance no slice.
            kind = parameter.dtype, parameter.device, parameter.requires_grad
            kinds.setdefault(kind, []).append(parameter)
        blocks = [Block(self._sharers, members, self._share) for members in kinds.values()]
        release_freed_memory()  # the weights have moved
        by_parameter = {piece.parameter: piece for block in blocks for piece in block.pieces}
        pieces = [by_parameter[parameter] for parameter in group["params"]]
        mine = [piece.weights for piece in pieces if piece.weights.numel()]
        self._inner.add_param_group(sharded_state.options(group) | {"params": mine})
        self.param_groups.append(group)
        self._blocks += blocks
        self._pieces.append(pieces)

    def _check(self, parameters: list[torch.Tensor]) -> None:
        names: dict[torch.Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        if any(p not in names or (p.requires_grad and not Reducer.of(p)) for p in parameters):
            raise UsageError(
                "ShardedOptimizer got a parameter whose gradient is not averaged.\n"
                "Pass the model as wrapped by ddp.DistributedDataParallel, and only its parameters."
            )
        spans = sorted((p.data_ptr(), p.nbytes, name) for p, name in names.items() if p.numel())
        for (start, size, name), (next_start, _, next_name) in itertools.pairwise(spans):
            if next_start < start + size:
                raise UsageError(
                    f"{name} and {next_name} share memory, and sharding would part them.\n"
                    "Tie them by assigning the parameter itself: a.weight = b.weight."
                )
        descriptions = [replicas.describe(names[p], p) for p in parameters]
        replicas.require_same(self._world, descriptions, "parameter groups")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update this rank's slices, and gather the other ranks'. Collective."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        self._step(announce(SHARDED_STEP, self._number))
        return loss

    def _step_without_data(self, join_state: JoinState) -> None:
        self._step(join_state)
        self.zero_grad()

    def _step(self, partial: JoinState | None) -> None:
        self._require_same_parameters()
        if partial:
            self._copy_gradients_and_options(root=partial.working[0])
        blocks = [b for b in self._blocks if any(p.parameter.grad is not None for p in b.pieces)]
        shared = any(block.shared for block in blocks)
        if shared:
            self._sharers.barrier("before the update")  # another rank may still read the weights
        for block in blocks:
            block.reclaim_parameters()
        self._update([piece for block in blocks for piece in block.pieces])
        for block in blocks:
            block.gather()
        if shared:
            self._sharers.barrier("after the update")

    def _require_same_parameters(self) -> None:
        ours = [[id(piece.parameter) for piece in group] for group in self._pieces]
        if ours != [list(map(id, group["params"])) for group in self.param_groups]:
            raise UsageError(
                "The parameters in a ShardedOptimizer's param_groups were edited, and its slices "
                "cannot follow.\nAdd parameters with add_param_group, freeze them with "
                "requires_grad_(False), or make a new optimizer."
            )

    def _copy_gradients_and_options(self, root: int) -> None:
        """Give every rank the gradients and the options of `root`, inside `join`.

        Ranks without data still update their slices, but have run no scheduler and no clipping.
        """
        parameters = [p for group in self.param_groups for p in group["params"]]
        mine = None
        if self._world.rank == root:
            grads = [None if p.grad is None else p.grad.detach().cpu() for p in parameters]
            mine = self._options(), grads
        options, grads = self._world.broadcast_object(mine, root, "sharded step")
        if self._world.rank != root:
            self._set_options(options)
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = None if grad is None else grad.to(parameter.device)

    def _options(self) -> list[dict[str, Any]]:
        return list(map(sharded_state.options, self.param_groups))

    def _set_options(self, options: list[dict[str, Any]]) -> None:
        for group, settings in zip(self.param_groups, options, strict=True):
            group.update(settings)

    def _update(self, pieces: list[Piece]) -> None:
        for outer, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            inner.update(sharded_state.options(outer))  # schedulers write to the outer groups
        updated = []
        for piece in pieces:
            if (grad := piece.parameter.grad) is not None:
                updated.append(piece.parameter)
                if piece.weights.numel():
                    piece.weights.grad = piece.cut_gradient(grad)
        # The write goes through an alias, which autograd would not notice.
        torch.autograd.graph.increment_version(updated)
        self._inner.step()
        self._inner.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state, as the plain optimizer would give it. Collective."""
        pieces = [piece for group in self._pieces for piece in group]
        return super().state_dict() | {
            "state": sharded_state.gather(self._sharers, self._inner, pieces)
        }

    def _slices(self) -> list[dict[str, Any]]:
        """Return this rank's part of the state, for `sharded_state.join`. It is not collective."""
        slices = self._own_slices()
        # When each host has the whole state, only that of rank 0's host is saved.
        return slices if 0 in self._sharers.members else [s | {"state": {}} for s in slices]

    def _own_slices(self) -> list[dict[str, Any]]:
        pieces = (piece for group in self._pieces for piece in group)
        return [sharded_state.describe_slice(self._inner, piece) for piece in pieces]

    def _slices_like_rank_0s(self) -> list[dict[str, Any]]:
        """Return this rank's part if rank 0 has the same, because each host has the whole state."""
        is_alike = self._sharers.rank == 0 and self._sharers.size == len(self._world.hosts[0])
        return self._own_slices() if is_alike else []

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a state from the plain optimizer, or from this one at any rank count."""
        super().load_state_dict(state_dict)
        state = vars(self).pop("state")  # PyTorch put it there, past our property
        for piece in (piece for group in self._pieces for piece in group):
            sharded_state.keep_slice(self._inner, piece, state.get(piece.parameter))


class HostShardedOptimizer(ShardedOptimizer):
    """Each host makes the whole update, so that no weights cross the network."""

    def _find_sharers(self) -> Group:
        world = self._world
        if len(world.hosts) == 1:
            return world
        neighbours = next(ranks for ranks in world.hosts if world.rank in ranks)
        return world.subgroup(f"optimizer {self._number}, host of {neighbours[0]}", neighbours)
