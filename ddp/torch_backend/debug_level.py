"""Keeps torch's debug level in step with its variable, which torch reads only when it is imported.

A level that the program sets with `dist.set_debug_level` stands until the variable changes.
"""

import os

import torch

_VARIABLE = "TORCH_DISTRIBUTED_DEBUG"
_seen = os.environ.get(_VARIABLE)


def follow_variable() -> None:
    global _seen
    if (now := os.environ.get(_VARIABLE)) != _seen:
        _seen = now
        torch._C._distributed_c10d.set_debug_level_from_env()
