"""A job's training state, apart from where it is stored: what it holds, and how it goes back."""

import functools
import hashlib
import json
import random
from array import array
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ddp.checkpoint import differences, trees
from ddp.checkpoint.snapshot import form_of
from ddp.comm.core.group import Group
from ddp.comm.paths.transfers import type_name
from ddp.data import generators
from ddp.data.loader import DataLoader
from ddp.sync.averaging import powersgd
from ddp.sync.reducer import Reducer
from ddp.sync.sharded import ShardedOptimizer
from ddp.sync.wrapper import DistributedDataParallel
from ddp_watchdog.model.errors import UsageError

State = dict[str, Any]
FEEDBACK = "powersgd"  # in the own state of a rank that compresses
DIFFERENCES = "differences"  # in a rank's own state, once that has been read

Traits = Mapping[str, Mapping[str, str]]  # by object: what must be as it was, for a state to fit


@dataclass(frozen=True)
class Description:
    """One rank's part of the state. Its tensors are the live ones, and have yet to be copied."""

    manifest: State = field(default_factory=dict)  # empty on every rank but 0
    outline: str = ""
    tensors: trees.Tensors = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)  # of those that may equal rank 0's

    def without_duplicates(self, world: Group) -> "Description":
        """Collective. A tensor that equals rank 0's of that name is left to rank 0."""
        if world.size == 1:
            return self
        first = world.broadcast_object(self.checksums, 0, "state of rank 0")
        same = dict(self.checksums.items() & first.items()) if world.rank else {}
        return replace(self, tensors={n: t for n, t in self.tensors.items() if n not in same})


class TrainingState:
    """The objects that a job saves and resumes. No method makes a collective."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        traits: Traits | None = None,
        *,
        from_rank_0: Collection[str] = (),
        optional: Collection[str] = (),
    ) -> None:
        """Both keywords name objects.

        At another number of ranks, every rank takes rank 0's state of those in `from_rank_0`.
        A checkpoint may lack those in `optional`, or have others of those names.
        """
        self._objects, self._more_traits = _plain(objects), traits or {}
        self.from_rank_0, self._optional = from_rank_0, optional
        self._traits: tuple[object, Traits] | None = None  # with the form of the tensors then

    @property
    def models(self) -> dict[str, nn.Module]:
        return {n: thing for n, thing in self._objects.items() if isinstance(thing, nn.Module)}

    @functools.cached_property
    def _generators(self) -> generators.Generators:
        return generators.find_generators(self.models)

    def traits(self) -> Traits:
        own = {n: dict(_traits(o)) for n, o in self._objects.items() if n not in self._optional}
        more = self._more_traits
        return {name: {**more.get(name, {}), **own.get(name, {})} for name in (*own, *more)}

    def digests(self) -> dict[str, int]:
        """Of the program's own objects, whose state may say which part of the work is a rank's."""
        return {
            name: differences.digest(_state_of(thing), name)
            for name, thing in self._objects.items()
            if not isinstance(thing, nn.Module | torch.optim.Optimizer | DataLoader)
        }

    def describe(self, step: int, rank: int, ranks: int) -> Description:
        tensors, manifest = trees.Tensors(), State()
        # PyTorch's ZeroRedundancyOptimizer has a state only on the rank that gathered it.
        objects = {
            name: thing
            for name, thing in self._objects.items()
            if rank == 0 or not hasattr(thing, "consolidate_state_dict")
        }
        named = [[name, trees.flatten(_state_of(o), name, tensors)] for name, o in objects.items()]
        checksums = differences.checksums(tensors, objects.values(), ranks) if ranks > 1 else {}
        outline = trees.flatten(self._own_state(), "rank", tensors)
        if rank:
            outline["objects"] = named
        else:
            form = form_of(tensors)
            if not self._traits or self._traits[0] != form:
                self._traits = form, self.traits()
            manifest = {"step": step, "ranks": ranks, "traits": self._traits[1]}
            manifest["state"] = {"dict": named}
        return Description(manifest, json.dumps(outline), tensors, checksums)

    def _own_state(self) -> State:
        """What a rank has beside the state of its objects."""
        version, words, spare = random.getstate()
        numpy: Any = np.random.get_state()
        compresses = any(reducer.layout.low_rank for reducer in Reducer.active)
        sharded = {n: o for n, o in self._objects.items() if isinstance(o, ShardedOptimizer)}
        return {
            **({FEEDBACK: {n: _feedback(m) for n, m in self.models.items()}} if compresses else {}),
            "random": {
                "python": [version, torch.frombuffer(array("q", words), dtype=torch.int64), spare],
                "numpy": numpy,
                "torch": torch.get_rng_state(),
                **({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}),
                "models": generators.states_of(self._generators),
            },
            "slices": {name: optimizer._slices() for name, optimizer in sharded.items()},
        }

    def restore(self, common: State, own: State | None) -> None:
        """`common` is rank 0's state of the objects. A rank that is new may have no `own`."""
        differences.apply(common, (own or {}).get(DIFFERENCES, ()))
        self._load(common)
        for name, model in self.models.items():
            feedback = (own or {}).get(FEEDBACK, {}).get(name, {})
            for key, parameter in model.named_parameters():
                powersgd.restore_feedback(parameter, feedback.get(key))
        if own:
            version, words, spare = own["random"]["python"]
            random.setstate((version, tuple(words.tolist()), spare))
            np.random.set_state(own["random"]["numpy"])
            torch.set_rng_state(own["random"]["torch"].clone())
            if "cuda" in own["random"] and torch.cuda.is_initialized():
                torch.cuda.set_rng_state(own["random"]["cuda"].clone())
            owned = generators.find_generators(self.models)
            generators.restore_states(owned, own["random"].get("models", {}))

    def _load(self, states: State) -> None:
        for name, thing in self._objects.items():
            if name in states:
                load = thing.load_state_dict if hasattr(thing, "load_state_dict") else thing.update
                load(states[name])


def _plain(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Models without their wrappers, so that their keys are the module's own."""
    for name, thing in objects.items():
        if not isinstance(thing, MutableMapping) and not hasattr(thing, "load_state_dict"):
            raise UsageError(
                f"A checkpoint cannot restore {name!r}, which is a {type(thing).__name__}.\n"
                "Give objects with state_dict and load_state_dict. Put plain values in a dict."
            )
    return {
        name: thing.module if isinstance(thing, DistributedDataParallel) else thing
        for name, thing in objects.items()
    }


def _state_of(thing: Any) -> Any:
    if isinstance(thing, ShardedOptimizer):  # whose own `state_dict` is collective
        return {"param_groups": torch.optim.Optimizer.state_dict(thing)["param_groups"]}
    return thing.state_dict() if hasattr(thing, "state_dict") else dict(thing)


def _feedback(module: nn.Module) -> State:
    found = ((name, powersgd.saved_feedback(p)) for name, p in module.named_parameters())
    return {name: feedback for name, feedback in found if feedback}


def random_digest() -> str:
    return hashlib.sha256(torch.get_rng_state().numpy().data).hexdigest()


def _traits(thing: Any) -> Iterator[tuple[str, str]]:
    if isinstance(thing, nn.Module):
        yield from tensor_traits(thing.state_dict()).items()
    elif isinstance(thing, torch.optim.Optimizer):
        inner = thing._inner if isinstance(thing, ShardedOptimizer) else thing
        yield "the kind", type(inner).__name__
        yield "the group sizes", str([len(group["params"]) for group in thing.param_groups])
    elif isinstance(thing, DataLoader):
        yield from thing._traits().items()


def tensor_traits(state: Mapping[str, Any]) -> dict[str, str]:
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return {name: f"{type_name(t.dtype)} {list(t.shape)}" for name, t in tensors.items()}
