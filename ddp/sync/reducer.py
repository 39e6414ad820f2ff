"""Averages a module's gradients during backward.

It is driven by hooks on the parameters, not by the wrapper's forward, so it goes on working
however the module is called.
"""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from ddp.comm.background import Background
from ddp.comm.group import Group
from ddp.sync import drift, engine, replicas
from ddp.sync.buckets import Layout
from ddp.sync.closing import close_step
from ddp_watchdog.errors import UsageError


class _Claim(NamedTuple):
    reducer: "Reducer"
    parameter: nn.Parameter
    identity: int
    hook: RemovableHandle


class Reducer:
    active: ClassVar[list["Reducer"]] = []  # oldest first, on every rank
    retired_groups: ClassVar[list[Group]] = []
    # By id of the parameter. One that is wrapped twice belongs to the later wrapper.
    _claims: ClassVar[dict[int, _Claim]] = {}

    def __init__(self, module: nn.Module, group: Group, cap_bytes: int) -> None:
        """Collective."""
        self.group = group
        self.syncing = True
        self.unsynced = False  # some `.grad` may hold this rank's gradient alone
        self._module = weakref.ref(module)
        self._cap_bytes = cap_bytes
        self._background = Background(group)
        self._closer: Callable[[], object] | None = None  # set while a step is open
        self._overlapping = False
        self._sent = self._steps = 0
        self._owned: set[int] = set()
        self.layout = self._lay_out(
            [(n, p) for n, p in module.named_parameters() if p.requires_grad]
        )
        for parameter in module.parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                self._claim(parameter)
        Reducer.active.append(self)
        # The module, not the wrapper, decides how long we live: programs may drop the wrapper.
        weakref.finalize(module, self._retire).atexit = False

    @classmethod
    def of(cls, parameter: Any) -> "Reducer | None":
        claim = cls._claims.get(id(parameter))
        return claim.reducer if claim and claim.identity == engine.identity(parameter) else None

    @property
    def module(self) -> nn.Module | None:
        return self._module()

    def _claim(self, parameter: nn.Parameter) -> None:
        if earlier := self._claims.get(id(parameter)):
            earlier.reducer._release(id(parameter))
            if not earlier.reducer._owned:
                earlier.reducer._retire()
        hook = engine.hook_gradient(parameter, self._on_gradient)
        self._claims[id(parameter)] = _Claim(self, parameter, engine.identity(parameter), hook)
        self._owned.add(id(parameter))

    def _release(self, key: int) -> None:
        self._owned.remove(key)
        self._claims.pop(key).hook.remove()

    def _retire(self) -> None:
        if self in Reducer.active:
            Reducer.active.remove(self)
            for key in list(self._owned):
                self._release(key)
            self._background.stop()
            del self.layout
            Reducer.retired_groups.append(self.group)

    def _lay_out(self, named: list[tuple[str, nn.Parameter]]) -> Layout:
        replicas.require_supported(named)
        layers = self.module.modules() if self.module is not None else ()
        embeddings = (m for m in layers if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = {id(embedding.weight) for embedding in embeddings if embedding.sparse}
        return Layout(self.group, named, sparse, self._cap_bytes)

    def _to_sync(self) -> list[tuple[str, nn.Parameter]]:
        """Our parameters as they are now. Frozen ones keep their slots, for a GAN thaws them."""
        named = []
        for name, parameter in self.module.named_parameters() if self.module is not None else ():
            owner = self.of(parameter)
            if owner is None and parameter.requires_grad:
                raise unwrapped_parameter(name)
            if owner is self and (parameter.requires_grad or self.layout.holds(parameter)):
                engine.run_last(parameter, self._claims[id(parameter)].hook)
                named.append((name, parameter))
        return named

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        self.unsynced = True
        if not self.syncing:
            return
        self.open_step()
        if self._overlapping and (slot := self.layout.slots.get(id(parameter))):
            slot.bucket.missing.discard(slot)
            buckets = self.layout.buckets
            # In order, whichever fills first: ranks may produce different gradients.
            while self._sent < len(buckets) and not buckets[self._sent].missing:
                buckets[self._sent].take_gradients()
                self._background.submit(buckets[self._sent].average)
                self._sent += 1

    def open_step(self) -> None:
        """Inside backward: see to it that gradients are averaged by the time it ends."""
        if self._closer and self._closer():
            return
        self.drop_abandoned_step()
        # A changed model needs a new layout. That is collective, so it waits for the close.
        self._overlapping = self.layout.fits(self._to_sync())
        for bucket in self.layout.buckets:
            bucket.missing = {slot for slot in bucket.slots if slot.parameter.requires_grad}
        self._closer = engine.EndOfBackward.schedule(_close_open_steps)

    def drop_abandoned_step(self) -> None:
        """Forget a step whose backward raised."""
        if self._closer:
            self._closer, self._sent = None, 0
            self._background.join()

    def sync_now(self) -> None:
        """Outside backward: the same calls that a backward makes."""
        self.drop_abandoned_step()
        self._overlapping = False
        self._close()

    def _close(self) -> None:
        sent, self._closer, self._sent = self._sent, None, 0
        if not self._overlapping and not self.layout.fits(named := self._to_sync()):
            self.layout = self._lay_out(named)
        unsent = self.layout.buckets[sent:]
        for bucket in unsent:
            bucket.take_gradients()
        self._background.join()
        for bucket in unsent:
            bucket.average()
        close_step(self.group, self.layout)
        self.unsynced = False
        self._steps += 1
        if self._steps % drift.CHECK_EVERY_STEPS == 0 and self.group.size > 1:
            drift.check_replicas(self.group, self.layout.named, self._steps)


def _close_open_steps() -> None:
    # One backward may pass through several models, in an order that differs between ranks.
    for reducer in list(Reducer.active):
        if reducer._closer and reducer._closer():
            reducer._close()


def unwrapped_parameter(name: str) -> UsageError:
    return UsageError(
        f"Parameter {name} was added, replaced or copied after its model was wrapped, "
        "so its gradient would not be averaged.\n"
        "Wrap the model again: ddp.DistributedDataParallel(model.module)."
    )
