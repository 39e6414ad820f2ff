"""The trainer, `python -m ddp.train`."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

__all__ = ["load_model"]


def load_model(path: str | os.PathLike[str]) -> "nn.Module":
    """Rebuild a built-in model from its run folder or `model.safetensors`. Needs no MPI."""
    from ddp.train.output.weights import load_built_in

    return load_built_in(path)
