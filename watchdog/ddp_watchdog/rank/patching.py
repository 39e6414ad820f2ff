"""Replaces attributes of classes that are written in C, such as mpi4py's.

Subclasses would be the supported way, but a program can tell them apart, and every object that
comes from C would slip past them. The classes refuse `setattr`, so this writes to their
dictionaries and tells the interpreter.
"""

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

Method = Callable[..., Any]
Patch = Callable[[type, str, Callable[[Method], Method]], None]  # `patch`, or a stand-in for it


def patch(cls: type, name: str, wrap: Callable[[Method], Method]) -> None:
    """Does nothing if this version of the class has no such method."""
    if (current := vars(cls).get(name)) is None:
        return
    decorator = type(current) if isinstance(current, classmethod | staticmethod) else None
    original = current.__func__ if decorator else current
    wrapper = functools.wraps(original)(wrap(original))
    replace_attribute(cls, name, decorator(wrapper) if decorator else wrapper)


def replace_attribute(cls: type, name: str, value: object) -> None:
    (namespace,) = gc.get_referents(vars(cls))
    namespace[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
