"""Keeps `torch.compile` from tracing our Python code, which makes calls that it cannot follow."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def hidden_from_the_compiler(function: _Function) -> _Function:
    """Do what `torch.compiler.disable` does, without the seconds that its import takes."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compiled_alone(function)


def never_compiled_alone(function: _Function) -> _Function:
    """Have it treated like torch's own Python, which is traced only as a part of its caller."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:  # before torch 2.7
        frames.skip_code(function.__code__)
    return function


def with_hidden_methods(cls: _Class) -> _Class:
    for member in vars(cls).values():
        if isinstance(function := getattr(member, "fget", member), types.FunctionType):
            hidden_from_the_compiler(function)
    return cls


def patch(cls: type, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a method by what `wrap` makes of it."""
    setattr(cls, name, hidden_from_the_compiler(wrap(getattr(cls, name))))
