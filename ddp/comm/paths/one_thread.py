"""Keeps the arithmetic between messages out of torch's pool of threads.

It is done in blocks that take microseconds. The pool would make each block wait for a second
thread, and that takes milliseconds while backward, a loader or a polling rank has the cores.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# OpenMP's setting holds for the calling thread alone, unlike `torch.set_num_threads`.
_set_threads = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)


def on_one_thread(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Have torch do all of the function's work on the thread that calls it."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        threads = torch.get_num_threads()
        if threads == 1 or not _set_threads:
            return function(*args, **kwargs)
        _set_threads(1)
        try:
            return function(*args, **kwargs)
        finally:
            _set_threads(threads)

    return call
