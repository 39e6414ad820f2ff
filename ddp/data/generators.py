"""Finds the random generators that an object owns, and saves, restores and reseeds them."""

import contextlib
import functools
import hashlib
import json
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ddp_watchdog.model.frames import is_users_file

Generators = dict[str, Any]  # by the path of attributes that leads to each

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
# The global generators are saved and seeded elsewhere, and the system's has no state.
_GLOBAL = (np.random.mtrand._rand, random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
_WITHOUT_ANY = (str, bytes, int, float, np.ndarray, torch.Tensor, types.ModuleType)
_DEEPEST = 16
_LONG = 256  # a container with more entries is searched only if its first has a generator


def find_generators(owner: Any) -> Generators:
    """Search an object's attributes and containers, and the variables that its code names."""
    found: Generators = {}
    seen = {id(generator): generator for generator in _GLOBAL}  # kept, so that no id is reused

    def search(thing: Any, path: str, depth: int) -> None:
        if issubclass(type(thing), _WITHOUT_ANY) or id(thing) in seen or depth > _DEEPEST:
            return
        seen[id(thing)] = thing
        if issubclass(type(thing), _KINDS):
            if not isinstance(thing, random.SystemRandom):
                found[path] = thing
            return
        is_long = issubclass(type(thing), dict | list | tuple) and len(thing) > _LONG
        before = len(found)
        for name, part in _parts(thing):
            search(part, f"{path}/{name}", depth + 1)
            if is_long and len(found) == before:
                break

    search(owner, "", 0)
    return found


def _parts(thing: Any) -> Iterator[tuple[object, Any]]:
    """Yield the name and value of everything that an object refers to.

    This runs none of the object's own code, since a property or a proxy might read data.
    """
    kind = type(thing)
    if issubclass(kind, dict):
        yield from dict.items(thing)
    elif issubclass(kind, list | tuple):
        yield from enumerate((list if isinstance(thing, list) else tuple).__iter__(thing))
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (("self", thing.__self__), ("function", getattr(thing, "__func__", None)))
    elif kind is functools.partial:
        yield from enumerate((thing.func, thing.args, thing.keywords))
    elif kind is types.FunctionType:
        yield from _variables(thing)
    elif issubclass(kind, type):
        # A module with no file is built in, or was loaded from the user's path or command line.
        file = getattr(sys.modules.get(thing.__module__), "__file__", None) or ""
        if thing.__module__ not in sys.builtin_module_names and is_users_file(file):
            yield from (*vars(thing).items(), ("bases", thing.__bases__))
    else:
        yield from _attributes(thing)
        yield "class", kind


def _attributes(thing: Any) -> list[tuple[str, Any]]:
    try:
        return list(object.__getattribute__(thing, "__dict__").items())
    except AttributeError:
        return []


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
    if is_users_file(code.co_filename):
        yield "defaults", (function.__defaults__, function.__kwdefaults__)
        yield from ((name, function.__globals__.get(name)) for name in _names_in(code))


def _names_in(code: types.CodeType) -> list[str]:
    """List the names that the code uses, including those in comprehensions and inner functions."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def states_of(generators: Generators) -> dict[str, str]:
    """Return each generator's state as text, which every way of saving can hold."""
    return {path: _state_of(generator) for path, generator in generators.items()}


def _state_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return json.dumps(state, default=np.ndarray.tolist)


def restore_states(generators: Generators, states: Mapping[str, str]) -> None:
    for path in generators.keys() & states.keys():
        generator = generators[path]
        text = states[path]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))
        elif isinstance(generator, random.Random):
            version, words, spare = json.loads(text)
            generator.setstate((version, tuple(words), spare))
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(json.loads(text))
        else:
            generator.bit_generator.state = json.loads(text)


@contextlib.contextmanager
def undisturbed(owner: Any) -> Iterator[None]:
    """Restore the owner's generators after a block that reads samples outside training."""
    generators = find_generators(owner)
    states = states_of(generators)
    try:
        yield
    finally:
        restore_states(generators, states)


def reseed(generators: Generators, states: Mapping[str, str], salt: int) -> None:
    """Seed each generator from its state and `salt`, so that equal generators stay equal."""
    for path in generators.keys() & states.keys():
        digest = hashlib.sha256(f"{salt} {states[path]}".encode()).digest()
        generator = generators[path]
        seed = int.from_bytes(digest[:4], "little")
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)
