"""The module that keeps a model's replicas equal."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ddp.comm.core.group import Group
from ddp.session import current_session
from ddp.sync import engine, replicas
from ddp.sync.allocator import keep_freed_memory
from ddp.sync.averaging.reduction import Reduction
from ddp.sync.buckets import DEFAULT_CAP_MB
from ddp.sync.join import joining
from ddp.sync.reducer import Reducer, unwrapped_parameter
from ddp.sync.step_guard import guard_optimizers
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import users_lines

_numbers = itertools.count(1)


class DistributedDataParallel(nn.Module):
    """Gives every rank the weights and buffers of rank 0, then averages gradients in backward.

    Every rank must wrap its models in the same order.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        bucket_cap_mb: float = DEFAULT_CAP_MB,
        compress: str | None = None,
        compress_rank: int | None = None,
        gradients_in_place: bool = True,
        check_replicas: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise UsageError(f"Cannot wrap a {type(module).__name__}.\nPass a torch.nn.Module.")
        if not 0 <= bucket_cap_mb < math.inf:
            raise UsageError(f"bucket_cap_mb is {bucket_cap_mb}.\nGive a size in MiB, such as 4.")
        reduction = Reduction.named(compress, compress_rank)
        self.module = module
        world = current_session().world
        state = [*module.named_parameters(), *module.named_buffers()]
        replicas.require_supported(state)
        parts = [f"check_replicas={check_replicas}", *(replicas.describe(*each) for each in state)]
        replicas.require_same(world, parts, "models")
        replicas.copy_from(world, 0, state)
        _free_retired_groups(world)
        group = world.duplicate(f"model {next(_numbers)}")
        cap_bytes = int(bucket_cap_mb * 2**20)
        self._own_reducer: Reducer | None = Reducer(
            module, group, cap_bytes, reduction, checked=check_replicas
        )
        self._own_reducer.writes_in_place = gradients_in_place
        guard_optimizers()
        keep_freed_memory()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        # A forward inside backward is a checkpoint's recomputation, and no new step.
        reducer = None if engine.inside_backward() else self._own_reducer
        if reducer:
            reducer.drop_abandoned_step()
            reducer.check.before_forward()
        if reducer and reducer.check.suspects.untried and self.training:
            with reducer.check.suspects.tracing(self.module):
                output = self.module(*args, **kwargs)
        else:
            output = self.module(*args, **kwargs)
        if isinstance(output, torch.Tensor) and output.requires_grad and output.is_leaf:
            output = output.view_as(output)  # a hook on a leaf would outlive this step
        ends = [t for t in tree_leaves(output) if isinstance(t, torch.Tensor) and t.grad_fn]
        # The first of the hooks to run empties this list, so the pass is counted off only once.
        unfinished = [reducer] if reducer and ends and self.module.training else []
        for waiting in unfinished:
            waiting.unfinished += 1
            waiting.check.site = users_lines()
        for tensor in ends:
            tensor.register_hook(functools.partial(self._on_output_gradient, unfinished))
        return output

    def _on_output_gradient(self, unfinished: list[Reducer], _: torch.Tensor) -> None:
        """Open the step, even if none of this rank's parameters is going to get a gradient."""
        if unfinished:
            unfinished.pop().unfinished -= 1
        if not engine.accumulates_everywhere():
            return
        if self._own_reducer and self._own_reducer in Reducer.active:
            self._own_reducer.on_output_gradient()
        else:
            self._reducers()  # raises if this wrapper is a copy, whose parameters have no reducer

    def _reducers(self) -> list[Reducer]:
        """Return the reducers of our trainable parameters. A later wrapper may have taken some."""
        found = set()
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad:
                if (reducer := Reducer.of(parameter)) is None:
                    raise unwrapped_parameter(name)
                found.add(reducer)
        return [reducer for reducer in Reducer.active if reducer in found]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward in here only accumulates. The next one outside averages the total."""
        own = [self._own_reducer] if self._own_reducer in Reducer.active else self._reducers()
        earlier = [(reducer, reducer.syncing) for reducer in own if reducer]
        for reducer, _ in earlier:
            reducer.syncing = False
        try:
            yield
        finally:
            for reducer, syncing in earlier:
                reducer.syncing = syncing

    def sync_gradients(self) -> None:
        """Average the gradients as they stand. A rank with no samples calls this for backward."""
        for reducer in self._reducers():
            if reducer.syncing:
                reducer.sync_now()

    def join(
        self, *followers: Any, divide_by_initial_world_size: bool = True, enable: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """A context for a loop that ranks leave after different numbers of steps.

        Those that have left supply zero gradients. At the end they take over the weights, buffers
        and optimizer state of the last, and the state of `followers`, such as a scheduler.
        """
        for follower in followers:
            if not hasattr(follower, "load_state_dict"):
                raise UsageError(
                    f"join got a {type(follower).__name__}, which has no load_state_dict.\n"
                    "Pass schedulers and their like, and give its options by name."
                )
        if not enable:
            return contextlib.nullcontext()
        return joining(self._reducers(), followers, divide_by_initial_world_size)

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, such as batch norm's running statistics."""
        replicas.copy_from(current_session().world, 0, self.module.named_buffers())

    def __getstate__(self) -> dict[str, Any]:
        # A copy, such as a moving average, can be evaluated. Training it is refused.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_own_reducer": None}


def _free_retired_groups(world: Group) -> None:
    """Free the groups of the models that have died on every rank.

    Freeing is collective, but the ranks' garbage collectors run at different times.
    """
    mine = {group.name: group for group in Reducer.retired_groups}
    everywhere = set(mine).intersection(*world.exchange(list(mine), "retired models"))
    for name in sorted(everywhere):
        Reducer.retired_groups.remove(mine[name])
        mine[name].free()
