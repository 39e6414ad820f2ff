"""A job's training state, apart from where it is stored: what it holds, and how it goes back."""

import hashlib
import json
import random
from array import array
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ddp.checkpoint import trees
from ddp.checkpoint.snapshot import form_of
from ddp.comm.transfers import type_name
from ddp.data.loader import DataLoader
from ddp.sync import powersgd, sharded_state
from ddp.sync.reducer import Reducer
from ddp.sync.sharded import ShardedOptimizer
from ddp.sync.wrapper import DistributedDataParallel
from ddp_watchdog.model.errors import UsageError

State = dict[str, Any]
FEEDBACK = "powersgd"  # in the own state of a rank that compresses

Traits = Mapping[str, Mapping[str, str]]  # by object: what must be as it was, for a state to fit


@dataclass(frozen=True)
class Saved:
    """The state of all ranks after one step."""

    step: int
    common: State
    own: list[State]  # for each rank that saved

    @classmethod
    def from_parts(cls, manifest: State, parts: Sequence[tuple[Any, trees.Tensors]]) -> "Saved":
        """From each rank's outline and tensors. Sharded optimizers become plain ones."""
        own = [trees.unflatten(*part) for part in parts]
        common = trees.unflatten(manifest["state"], parts[0][1])
        slices = [state.pop("slices") for state in own]
        for name in slices[0]:
            common[name]["state"] = sharded_state.join([by_name[name] for by_name in slices])
        return cls(manifest["step"], common, own)


@dataclass(frozen=True)
class Description:
    """One rank's part of the state. Its tensors are the live ones, and have yet to be copied."""

    manifest: State  # empty on every rank but 0
    outline: str
    tensors: trees.Tensors


class TrainingState:
    """The objects that a job saves and resumes. No method makes a collective."""

    def __init__(self, objects: Mapping[str, Any], traits: Traits | None = None) -> None:
        self._objects, self._more_traits = _plain(objects), traits or {}
        self._traits: tuple[object, Traits] | None = None  # with the form of the tensors then

    @property
    def models(self) -> dict[str, nn.Module]:
        return {n: thing for n, thing in self._objects.items() if isinstance(thing, nn.Module)}

    def traits(self) -> Traits:
        own = {name: dict(_traits(thing)) for name, thing in self._objects.items()}
        more = self._more_traits
        return {name: {**more.get(name, {}), **own.get(name, {})} for name in (*own, *more)}

    def describe(self, step: int, rank: int, ranks: int) -> Description:
        tensors, manifest = trees.Tensors(), State()
        common = _common_state(self._objects) if rank == 0 else {}
        outline = trees.flatten(_own_state(self._objects), "rank", tensors)
        if rank == 0:
            named = [[name, trees.flatten(value, name, tensors)] for name, value in common.items()]
            form = form_of(tensors)
            if not self._traits or self._traits[0] != form:
                self._traits = form, self.traits()
            manifest = {"step": step, "ranks": ranks, "traits": self._traits[1]}
            manifest["state"] = {"dict": named}
        return Description(manifest, json.dumps(outline), tensors)

    def restore(self, common: State, own: State | None) -> None:
        for name, thing in self._objects.items():
            state = common[name]
            if own:
                state.update(own["buffers"].get(name, {}))
            if hasattr(thing, "load_state_dict"):
                thing.load_state_dict(state)
            else:
                thing.update(state)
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


def _common_state(objects: Mapping[str, Any]) -> State:
    """What all ranks agree on. Rank 0 alone takes it, so it makes no collective."""

    def state_of(thing: Any) -> Any:
        if isinstance(thing, ShardedOptimizer):
            return {"param_groups": torch.optim.Optimizer.state_dict(thing)["param_groups"]}
        return thing.state_dict() if hasattr(thing, "state_dict") else dict(thing)

    return {name: state_of(thing) for name, thing in objects.items()}


def _own_state(objects: Mapping[str, Any]) -> State:
    """What differs between ranks."""
    version, words, spare = random.getstate()
    numpy: Any = np.random.get_state()
    compresses = any(reducer.layout.low_rank for reducer in Reducer.active)
    models = {n: thing for n, thing in objects.items() if isinstance(thing, nn.Module)}
    return {
        **({FEEDBACK: {n: _feedback(model) for n, model in models.items()}} if compresses else {}),
        "random": {
            "python": [version, torch.frombuffer(array("q", words), dtype=torch.int64), spare],
            "numpy": numpy,
            "torch": torch.get_rng_state(),
            **({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}),
        },
        "buffers": {n: _buffers(model) for n, model in models.items()},
        "slices": {n: o._slices() for n, o in objects.items() if isinstance(o, ShardedOptimizer)},
    }


def _buffers(module: nn.Module) -> State:
    buffers = dict(module.named_buffers())
    stored = module.state_dict().keys() if buffers else ()
    return {name: buffer for name, buffer in buffers.items() if name in stored}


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
