"""Runs the user's FILE.py:FUNCTION, and reports its failures as one message."""

import contextlib
import functools
import importlib.util
import inspect
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import is_ours, place_text, stack_of, telling_frame


def names_function(text: str) -> bool:
    """Whether an option's value is meant as FILE.py:FUNCTION, even if it lacks the function."""
    return text.endswith(".py") or text.rpartition(":")[0].endswith(".py")


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def absolute(text: str) -> str:
    """Make the path in FILE.py:FUNCTION absolute. Any other text is returned as it is."""
    file, _, name = text.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{name}" if file.endswith(".py") else text


def call_function(text: str, option: str) -> Any:
    function = _find_function(text, option)
    with reporting_failure_of(f"{option}: {text.rpartition(':')[2]}()"):
        return function()


def make_module(text: str, pads: bool = True) -> nn.Module:
    """Call the function of --model. `pads` says that the trainer may choose the model's pad id."""
    if not isinstance(model := call_function(text, "--model"), nn.Module):
        raise UsageError(
            f"--model: {text} returned a {type(model).__name__}.\nMake it return a torch.nn.Module."
        )
    for part in model.modules():
        if pads and hasattr(part, "save_pretrained"):
            _supply_pad_id(getattr(part, "config", None))
    return model


def _supply_pad_id(config: Any) -> None:
    """Set a missing pad id: GPT-2 has none, and its classifier takes no batch without one."""
    if getattr(config, "pad_token_id", 0) is None:
        end = getattr(config, "eos_token_id", None)
        is_known = isinstance(end, int) and end < getattr(config, "vocab_size", 0)
        config.pad_token_id = end if is_known else -1  # which no token equals


def load_loss(text: str) -> Any:
    """Load --loss. A class, or a function without parameters, is called to make the loss."""
    function = _find_function(text, "--loss")
    makes_it = inspect.isclass(function) or (
        inspect.isfunction(function) and not inspect.signature(function).parameters
    )
    loss = call_function(text, "--loss") if makes_it else function
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        raise UsageError(
            f"--loss: {text} has parameters, which nothing would train.\n"
            "Make it part of the model, and have the model return its loss."
        )
    return loss


def _find_function(text: str, option: str) -> Any:
    file, _, name = text.rpartition(":")
    if not file.endswith(".py"):
        raise UsageError(f"{option} {text} names no function.\nWrite {option} FILE.py:FUNCTION.")
    path = Path(file).expanduser()
    if not path.is_file():
        raise UsageError(f"{option}: there is no file {path.absolute()}.\nCheck the path.")
    with reporting_failure_of(f"{option}: importing {file}"):
        module = _import_file(path.resolve())
    if not callable(function := getattr(module, name, None)):
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise UsageError(
            f"{option}: {file} has no function {name!r}.\nIt has: {', '.join(own) or 'none'}."
        )
    return function


@contextlib.contextmanager
def reporting_failure_of(subject: str) -> Iterator[None]:
    """Turn any error in the block into a UsageError that says "`subject` failed with ..."."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"{subject} failed with {describe_error(error)}") from None


def describe_error(error: BaseException) -> str:
    """Give the error's type and message, and its line if that is not in our own code."""
    frame = telling_frame(stack_of(error))
    place = f" at {place_text(frame)}" if frame and not is_ours(frame) else ""
    return f"{type(error).__name__}{place}: {error}"


@functools.cache
def _import_file(path: Path) -> ModuleType:
    # As for a script, modules beside the file can be imported.
    sys.path.insert(0, str(path.parent))
    loaded = sys.modules.get(path.stem)
    if loaded and getattr(loaded, "__file__", "") == str(path):
        return loaded
    # Another module of the same name must not be replaced.
    name = f"{path.stem}_{len(sys.modules)}" if loaded else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
