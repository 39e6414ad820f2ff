"""Describes and restores a job's training state, wherever that is stored."""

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
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten_with_path, tree_map_with_path

from ddp.checkpoint import differences, trees
from ddp.checkpoint.snapshot import form_of
from ddp.comm.paths.transfers import type_name
from ddp.data import generators
from ddp.data.loader import DataLoader
from ddp.sync.averaging import powersgd
from ddp.sync.reducer import Reducer
from ddp.sync.sharded import ShardedOptimizer
from ddp.sync.wrapper import DistributedDataParallel
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.recorders.torch_distributed import gpu

State = dict[str, Any]
# Keys in a rank's own state.
FEEDBACK = "powersgd"  # PowerSGD's error feedback, if the job compresses
DIFFERENCES = "differences"  # from rank 0's state; added when a checkpoint is read

# For each object, the facts that must not have changed for a saved state to fit, such as shapes.
Traits = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Description:
    """One rank's part of the state. Its tensors are the live ones, and have yet to be copied."""

    manifest: State = field(default_factory=dict)  # empty on every rank but 0
    outline: str = ""
    tensors: trees.Tensors = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)  # of those that may equal rank 0's

    def equal_to(self, checksums: Mapping[str, str]) -> trees.Tensors:
        """Return the tensors that equal those of the same name on a rank with these checksums."""
        same = dict(self.checksums.items() & checksums.items())
        return {name: tensor for name, tensor in self.tensors.items() if name in same}

    def without(self, names: Collection[str]) -> "Description":
        return replace(self, tensors={n: t for n, t in self.tensors.items() if n not in names})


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
        """`from_rank_0` and `optional` hold names of objects.

        At another number of ranks, every rank takes rank 0's state of those in `from_rank_0`. Those
        in `optional` are not checked: a checkpoint may lack them, or have others of those names.
        """
        self._objects = _plain(objects)
        self._more_traits = traits or {}
        self.from_rank_0 = from_rank_0
        self._optional = optional
        # The traits are found again only when the tensors' names, dtypes or shapes change.
        self._traits: Traits = {}
        self._form_of_traits: list[object] | None = None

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
        """Hash the state of each object that is no model, optimizer or loader.

        Such a state may record which part of the work is this rank's.
        """
        return {
            name: differences.digest(_state_of(thing), name)
            for name, thing in self._objects.items()
            if not isinstance(thing, nn.Module | Optimizer | DataLoader)
        }

    def describe(self, step: int, rank: int, ranks: int) -> Description:
        """Describe this rank's part of a checkpoint, without copying any tensor."""
        tensors = trees.Tensors()
        manifest = State()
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
            if form != self._form_of_traits:
                self._traits = self.traits()
                self._form_of_traits = form
            manifest = {"step": step, "ranks": ranks, "traits": self._traits}
            manifest["state"] = {"dict": named}
        return Description(manifest, json.dumps(outline), tensors, checksums)

    def _own_state(self) -> State:
        """Return what a rank saves beside the state of its objects."""
        own = State()
        if any(reducer.layout.low_rank for reducer in Reducer.active):
            own[FEEDBACK] = {name: _feedback(model) for name, model in self.models.items()}
        own["random"] = self._random_state()
        own["slices"] = {
            name: thing._slices()
            for name, thing in self._objects.items()
            if isinstance(thing, ShardedOptimizer)
        }
        return own

    def slices_like_rank_0s(self) -> trees.Tensors:
        """Return the optimizers' slices that this rank has too, by their names in rank 0's part."""
        tensors = trees.Tensors()
        sharded = {n: o for n, o in self._objects.items() if isinstance(o, ShardedOptimizer)}
        slices = {name: optimizer._slices_like_rank_0s() for name, optimizer in sharded.items()}
        trees.flatten({"slices": slices}, "rank", tensors)
        return tensors

    def _random_state(self) -> State:
        version, words, spare = random.getstate()
        state: State = {
            "python": [version, torch.frombuffer(array("q", words), dtype=torch.int64), spare],
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
        }
        state |= gpu.random_state()
        state["models"] = generators.states_of(self._generators)
        return state

    def restore(self, common: State, own: State | None) -> None:
        """Load a saved state. `common` is rank 0's state of the objects.

        `own` is what this rank saved for itself, which a rank that is new to the job may lack.
        """
        own = own or {}
        differences.apply(common, own.get(DIFFERENCES, ()))
        self._load(common)
        for name, model in self.models.items():
            feedback = own.get(FEEDBACK, {}).get(name, {})
            for key, parameter in model.named_parameters():
                powersgd.restore_feedback(parameter, feedback.get(key))
        if own:
            self._restore_random_state(own["random"])

    def _restore_random_state(self, state: State) -> None:
        version, words, spare = state["python"]
        random.setstate((version, tuple(words.tolist()), spare))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"].clone())
        gpu.set_random_state(state)
        generators.restore_states(generators.find_generators(self.models), state.get("models", {}))

    def _load(self, states: State) -> None:
        for name, thing in self._objects.items():
            if name in states:
                load = thing.load_state_dict if hasattr(thing, "load_state_dict") else thing.update
                # A model or an optimizer moves what it is given, but a program's own may not.
                needs_moving = gpu.in_use() and not isinstance(thing, nn.Module | Optimizer)
                load(_placed_like(states[name], _state_of(thing)) if needs_moving else states[name])


def _placed_like(saved: Any, present: Any) -> Any:
    """Move each saved tensor to the device of the one that it replaces, if there is one."""
    places = dict(tree_flatten_with_path(present)[0])

    def moved(path: Any, value: Any) -> Any:
        are_tensors = all(isinstance(each, torch.Tensor) for each in (value, places.get(path)))
        return value.to(places[path].device) if are_tensors else value

    return tree_map_with_path(moved, saved)


def _plain(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Check the objects, and unwrap the models, so that their keys are the module's own."""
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
        return {"param_groups": Optimizer.state_dict(thing)["param_groups"]}
    return thing.state_dict() if hasattr(thing, "state_dict") else dict(thing)


def _feedback(module: nn.Module) -> State:
    found = ((name, powersgd.saved_feedback(p)) for name, p in module.named_parameters())
    return {name: feedback for name, feedback in found if feedback}


def random_digest() -> str:
    return hashlib.sha256(torch.get_rng_state().numpy().data).hexdigest()


def _traits(thing: Any) -> Iterator[tuple[str, str]]:
    if isinstance(thing, nn.Module):
        yield from tensor_traits(thing.state_dict()).items()
    elif isinstance(thing, Optimizer):
        inner = thing._inner if isinstance(thing, ShardedOptimizer) else thing
        yield "the kind", type(inner).__name__
        yield "the group sizes", str([len(group["params"]) for group in thing.param_groups])
    elif isinstance(thing, DataLoader):
        yield from thing._traits().items()


def tensor_traits(state: Mapping[str, Any]) -> dict[str, str]:
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return {name: f"{type_name(t.dtype)} {list(t.shape)}" for name, t in tensors.items()}
