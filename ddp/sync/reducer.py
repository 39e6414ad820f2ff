"""Averages a module's gradients during backward.

It is driven by hooks on the parameters, not by the wrapper's forward, so it goes on working
however the module is called.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ddp.comm.core.background import Background
from ddp.comm.core.group import Group
from ddp.sync import engine, in_place, replicas
from ddp.sync.averaging.reduction import Reduction
from ddp.sync.buckets import Bucket, Layout, sparing_kept
from ddp.sync.drift.check import ReplicaCheck
from ddp.sync.join_announcements import GRADIENTS, JoinState, announce
from ddp.sync.model_fingerprint import ModelFingerprint
from ddp.sync.registry import Registry
from ddp.sync.step_end import close_step
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.recorders.torch_distributed.training import hooks
from ddp_watchdog.recorders.torch_distributed.training.replica import Replica


class _Claim(NamedTuple):
    """The reducer that averages a parameter's gradient, and the hook that tells it."""

    reducer: "Reducer"
    parameter: nn.Parameter
    identity: int
    hook: RemovableHandle


class _Survey(NamedTuple):
    """Facts about the model's parameters, which are cached while `fingerprint` is current."""

    fingerprint: ModelFingerprint
    named: list[tuple[str, nn.Parameter]]  # the parameters that this reducer averages
    fits: bool  # whether the present layout was made for them
    trains: bool  # whether any of them needs a gradient
    hooks: list[tuple[dict[int, Any], int]]  # where our hooks are, for `engine.run_last`
    buckets: dict[object, Bucket]  # by id of each parameter that should get a gradient
    counts: Counter[Bucket]  # how many gradients each bucket should get
    matrices: set[int]  # ids of the weights whose gradients are worth writing in place


class Reducer:
    """Averages the gradients of one wrapped module.

    The first gradient of a backward opens a step. Each bucket then goes to a background thread as
    it fills, and the end of the backward closes the step by averaging the rest.
    """

    active: ClassVar[Registry["Reducer"]] = Registry()  # oldest first, on every rank
    retired_groups: ClassVar[list[Group]] = []
    # By id of the parameter. One that is wrapped twice belongs to the later wrapper.
    _claims: ClassVar[dict[int, _Claim]] = {}
    _claimed: ClassVar[set[tuple[int, int]]] = set()  # ids with their identities

    def __init__(
        self, module: nn.Module, group: Group, cap_bytes: int, reduction: Reduction, checked: bool
    ) -> None:
        """Lay out the buckets, which is collective, and hook the parameters."""
        self.group = group
        self.syncing = True  # False inside `no_sync`
        self.writes_in_place = True
        self.unsynced = False  # some `.grad` may hold this rank's gradient alone
        self.unfinished = 0  # forward passes since the last averaging whose backward has not come
        self._module = weakref.ref(module)
        self._cap_bytes = cap_bytes
        self._reduction = reduction
        self._background = Background(group)
        self._surveyed: _Survey | None = None
        self._owned: set[int] = set()  # ids of the parameters that we have claimed

        # While a step is open, a weak reference to the callback that will close it. The reference
        # is dead if the backward has raised.
        self._closer: Callable[[], object] | None = None
        self._overlapping = False  # whether buckets may leave during this backward
        self._awaited: dict[object, Bucket] = {}  # the gradients yet to come, as in `_Survey`
        self._filled: list[Bucket] = []  # in the order in which they became full
        self._sent = 0  # how many buckets have gone to the background thread

        self._replica: Replica | None = None
        self._loop = hooks.loop_of(group.job.watchdog)
        self.check = ReplicaCheck(group, group.name, checked)
        self.check.module = self._module
        self.layout = self._lay_out(
            [(n, p) for n, p in module.named_parameters() if p.requires_grad]
        )
        for parameter in module.parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                self._claim(parameter)
        Reducer.active.add(self)
        # The module, not the wrapper, decides how long we live: programs may drop the wrapper.
        weakref.finalize(module, self._retire).atexit = False

    @classmethod
    def of(cls, parameter: Any) -> "Reducer | None":
        """Return the reducer that averages this parameter's gradient, if there is one."""
        claim = cls._claims.get(id(parameter))
        return claim.reducer if claim and claim.identity == engine.identity(parameter) else None

    @classmethod
    def claims_all(cls, parameters: Sequence[torch.Tensor]) -> bool:
        """Whether each of them has a reducer. It is quicker than calling `of` for each."""
        keys = zip(map(id, parameters), map(engine.identity, parameters), strict=True)
        return cls._claimed.issuperset(keys)

    @property
    def module(self) -> nn.Module | None:
        return self._module()

    def _claim(self, parameter: nn.Parameter) -> None:
        """Hook the parameter's gradient, and take it from any earlier reducer."""
        if earlier := self._claims.get(id(parameter)):
            earlier.reducer._release(id(parameter))
            if not earlier.reducer._owned:
                earlier.reducer._retire()
        hook = engine.hook_gradient(parameter, self._on_gradient)
        self._claims[id(parameter)] = _Claim(self, parameter, engine.identity(parameter), hook)
        self._claimed.add((id(parameter), engine.identity(parameter)))
        self._owned.add(id(parameter))

    def _release(self, key: int) -> None:
        self._owned.discard(key)
        self._surveyed = None
        if claim := self._claims.pop(key, None):  # the garbage collector may just have retired us
            self._claimed.discard((key, claim.identity))
            claim.hook.remove()

    def _retire(self) -> None:
        """Let go of the hooks and the buckets. The next wrapper to be made frees our group."""
        if Reducer.active.discard(self):
            for key in list(self._owned):
                self._release(key)
            self._background.stop()
            self.check.close()
            del self.layout
            self._replica = None
            self._loop.replicas.pop(self, None)
            self._awaited = {}
            self._filled = []
            self._closer = None
            Reducer.retired_groups.append(self.group)

    def _lay_out(self, named: list[tuple[str, nn.Parameter]]) -> Layout:
        replicas.require_supported(named)
        layers = self.module.modules() if self.module is not None else ()
        embeddings = (m for m in layers if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(embedding.weight) for embedding in embeddings if embedding.sparse}
        self.check.cover(dict(named))
        group = self.group
        if group.size > 1:
            self._replica = hooks.follow(self._loop, self, dict(named), group.name, group.members)
        return Layout(self.group, named, sparse, self._cap_bytes, self._reduction)

    def _survey(self) -> _Survey:
        """Describe our parameters as they are now.

        One that has been frozen keeps its slot, since a GAN unfreezes it again at the next step.
        """
        if self._surveyed and self._surveyed.fingerprint.is_current():
            return self._surveyed
        module = self.module if self.module is not None else nn.Module()
        named = []
        for name, parameter in module.named_parameters():
            owner = self.of(parameter)
            if owner is None and parameter.requires_grad:
                raise unwrapped_parameter(name)
            if owner is self and (parameter.requires_grad or self.layout.holds(parameter)):
                named.append((name, parameter))
        fits = self.layout.fits(named)
        slots = [s for s in self.layout.slots.values() if fits and s.parameter.requires_grad]
        keys = (id(slot.parameter) for slot in slots)
        buckets: dict[object, Bucket] = {key: self.layout.bucket_of[key] for key in keys}
        matrices = (s for s in slots if s.large and s.view.ndim == 2 and s.view.is_cpu)
        self._surveyed = _Survey(
            fingerprint=ModelFingerprint(module),
            named=named,
            fits=fits,
            trains=any(parameter.requires_grad for _, parameter in named),
            hooks=[engine.place_of(self._claims[id(parameter)].hook) for _, parameter in named],
            buckets=buckets,
            counts=Counter(buckets.values()),
            matrices={id(slot.parameter) for slot in matrices},
        )
        return self._surveyed

    def on_output_gradient(self) -> None:
        """Open a step, when a plain backward reaches one of the wrapper's outputs."""
        if self._closer and self._closer():
            return
        if (survey := self._survey()).trains and self.syncing:
            self._open_step(survey)
            if self.writes_in_place and survey.matrices and (node := engine.current_node()):
                in_place.redirect_gradients(node, survey.matrices, self._lend)

    def _lend(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Return the parameter's slot for backward to write into, or None if that is not safe."""
        key = id(parameter)
        is_open = self._closer and self._closer() and self.syncing
        if not is_open or key not in self._awaited or parameter.grad is not None:
            return None
        slot = self.layout.slots[key]
        if (
            engine.gradient_is_observed(parameter)
            or slot.view.dtype != parameter.dtype
            or slot.is_kept()
        ):
            return None
        # The bucket must now wait for this very backward to accumulate, and not for a nested one.
        self._awaited[key, engine.current_backward()] = self._awaited.pop(key)
        return slot.view

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        """Count a gradient that backward has just accumulated, and send the full buckets."""
        self.unsynced = True
        if not self.syncing:
            return
        if not (self._closer and self._closer()):
            self._open_step(self._survey())
        key = id(parameter)
        take = self._awaited.pop
        # The second form of key is that of a slot which `_lend` has given out.
        if bucket := take(key, None) or take((key, engine.current_backward()), None):
            bucket.missing -= 1
            if not bucket.missing:
                self._filled.append(bucket)
                self._send_full_buckets()

    def _send_full_buckets(self) -> None:
        """Send full buckets in the layout's order, since ranks may fill them in different orders.

        The last has nothing left to overlap with, and waits for the step to close. So does one
        with a gradient that the program has kept, since the rest of backward may read that.
        """
        buckets = self.layout.buckets
        while self._sent < len(buckets) - 1 and not buckets[self._sent].missing:
            if buckets[self._sent].kept():
                return
            buckets[self._sent].take_gradients(replica=self._replica)
            self._background.submit(buckets[self._sent].start)
            self._sent += 1

    def _open_step(self, survey: _Survey) -> None:
        """Arrange for the gradients to be averaged by the time the running backward ends."""
        self.drop_abandoned_step()
        engine.run_last(survey.hooks)
        # A changed model needs a new layout. That is collective, so it waits for the close.
        self._overlapping = survey.fits
        self._awaited = survey.buckets.copy()
        for bucket in self.layout.buckets:
            bucket.missing = survey.counts[bucket]
        self._closer = engine.EndOfBackward.schedule(_close_open_steps)

    def drop_abandoned_step(self) -> None:
        """Forget a step whose backward raised."""
        if self._closer:
            self._reset_step()
            self._background.join()

    def _reset_step(self) -> None:
        self._closer = None
        self._sent = 0
        self._filled = []

    def sync_now(self) -> None:
        """Average the gradients outside backward, with the same collectives as a backward."""
        self.drop_abandoned_step()
        self._overlapping = False
        self.unfinished = 0
        self._close(announce(GRADIENTS, self.group.name))

    def stand_in(self, join_state: JoinState) -> None:
        """Take part in an average inside `join`, for a rank that has run out of data.

        It contributes any gradients that it accumulated under `no_sync`, and otherwise zeros.
        """
        self.drop_abandoned_step()
        self._overlapping = False
        if not self.unsynced:
            self._drop_gradients()
        self._close(join_state)
        self._drop_gradients()

    def _drop_gradients(self) -> None:
        for _, parameter in self.layout.named:
            parameter.grad = None

    def _close(self, partial: JoinState | None) -> None:
        """End the step: average the buckets that are left, set `.grad`, and check the replicas.

        It is collective. `partial` is given inside `join`, once some ranks have run out of data.
        """
        self.group.job.steps.note_training()
        sent, filled = self._sent, self._filled
        self._reset_step()
        if not self._overlapping and not (survey := self._survey()).fits:
            self.layout = self._lay_out(survey.named)
            self._surveyed = None
        unsent = self.layout.buckets[sent:]
        with sparing_kept(unsent):
            for bucket in unsent:
                bucket.take_gradients(final=True, replica=self._replica)
            on_gpu_since = self._loop.stopwatch.mark_gpu()
            self._background.join()
            for bucket in unsent:
                bucket.start()
            for bucket in self.layout.buckets:
                bucket.buffer.finish()
            unfinished, self.unfinished = self.unfinished, 0
            ranks_agree = close_step(self.group, self.layout, unfinished)
            self._loop.stopwatch.add_gpu_wait(on_gpu_since)
        if not self.layout.is_ordered:
            self.layout.learn_order(self.group, filled)
        self.unsynced = False
        is_due = self.check.count_pass()
        if partial:  # some replicas are behind, and will catch up
            self._average_over_working_ranks(partial)
            self.check.postpone()
            return
        if not ranks_agree and self.check.enabled:
            views = self.group.exchange([unfinished, self.check.line], "skipped passes")
            self.check.warn_of_skips(dict(zip(self.group.members, views, strict=True)))
        if is_due:
            self.check.compare()

    def _average_over_working_ranks(self, join_state: JoinState) -> None:
        """Rescale the means to leave out the ranks with no data, if the program asked for that."""
        if join_state.divide_by_all:
            return
        for _, parameter in self.layout.named:
            if parameter.grad is not None:
                parameter.grad.mul_(self.group.size / len(join_state.working))


def _close_open_steps() -> None:
    # One backward may pass through several models, in an order that differs between ranks. So the
    # first callback closes them all, in the order in which they were wrapped.
    for reducer in Reducer.active:
        if reducer._closer and reducer._closer():
            reducer._close(announce(GRADIENTS, reducer.group.name))


def unwrapped_parameter(name: str) -> UsageError:
    return UsageError(
        f"Parameter {name} was added, replaced or copied after its model was wrapped, "
        "so its gradient would not be averaged.\n"
        "Wrap the model again: ddp.DistributedDataParallel(model.module)."
    )
