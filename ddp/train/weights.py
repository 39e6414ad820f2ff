"""`model.safetensors`: the plain module's weights, and for a built-in model its blueprint."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import nn

from ddp.train.models import Blueprint, BuiltIn
from ddp_watchdog.errors import UsageError

FORMAT = 1
WEIGHTS_NAME = "model.safetensors"


def save_weights(model: nn.Module, path: Path) -> None:
    """The file is whole or absent."""
    metadata = {"format": "pt", "ddp_format": str(FORMAT)}  # other libraries look for "pt"
    if isinstance(model, BuiltIn):
        metadata["ddp_model"] = json.dumps(asdict(model.blueprint))
    # Copies, so that tied weights are stored under each name and load strictly.
    tensors = {
        key: value.to_dense().clone(memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
    }
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.touch()
        mode = aside.stat().st_mode  # safetensors ignores the umask
        safetensors.torch.save_file(tensors, aside, metadata)
        aside.chmod(mode)
        with aside.open("rb") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot write {path}: {error}.\nFree some space there.") from None
    finally:
        aside.unlink(missing_ok=True)


def load_built_in(place: str | os.PathLike[str]) -> nn.Module:
    path = Path(place, WEIGHTS_NAME) if Path(place).is_dir() else Path(place)
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    if int(metadata.get("ddp_format", FORMAT)) > FORMAT:
        raise UsageError(f"{path} was written by a later mpi-ddp.\nUpgrade mpi-ddp.")
    if "ddp_model" not in metadata:
        raise UsageError(
            f"{path} does not hold a built-in model.\n"
            "Build your module, then: module.load_state_dict(safetensors.torch.load_file(path))"
        )
    fields = json.loads(metadata["ddp_model"])
    model = BuiltIn(Blueprint(**fields | {"input_shape": tuple(fields["input_shape"])}))
    model.load_state_dict(safetensors.torch.load_file(path))
    return model.eval()
