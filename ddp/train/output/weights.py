"""`model.safetensors`: the plain module's weights, and for a built-in model its blueprint."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import safetensors
import safetensors.torch
import torch
from torch import nn

from ddp.train.model.models import Blueprint, BuiltIn
from ddp.train.output.run_folder import WEIGHTS_NAME
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.system.files import replacing

FORMAT = 1


def save_weights(model: nn.Module, path: Path, epoch: int | None = None) -> None:
    """Write the model's weights. The file gets its name only once it is complete."""
    metadata = {"format": "pt", "ddp_format": str(FORMAT)}  # other libraries look for "pt"
    if epoch:
        metadata["ddp_epoch"] = str(epoch)
    if isinstance(model, BuiltIn):
        metadata["ddp_model"] = json.dumps(asdict(model.blueprint))
    # Copies, so that tied weights are stored under each name and load strictly.
    tensors = {
        key: value.to_dense().cpu().clone(memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
    }
    try:
        with replacing(path) as aside:
            aside.touch()
            mode = aside.stat().st_mode  # safetensors ignores the umask
            safetensors.torch.save_file(tensors, aside, metadata)
            aside.chmod(mode)
            with aside.open("r+b") as file:
                _order_metadata(file)
                os.fsync(file.fileno())
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot write {path}: {error}.\nFree some space there.") from None


def _order_metadata(file: BinaryIO) -> None:
    """Sort the file's metadata, so that equal weights give equal files."""
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(length))
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    if len(text) <= length:
        file.seek(8)
        file.write(text.ljust(length))
        file.flush()


def weights_file(place: str | os.PathLike[str]) -> Path:
    return Path(place, WEIGHTS_NAME) if Path(place).is_dir() else Path(place)


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        tensors = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    if int(metadata.get("ddp_format", FORMAT)) > FORMAT:
        raise UsageError(f"{path} was written by a later mpi-ddp.\nUpgrade mpi-ddp.")
    return tensors, metadata


def load_weights(model: nn.Module, path: Path) -> dict[str, str]:
    """Load the file's weights into the model, and return its metadata."""
    tensors, metadata = read_weights(path)
    sparse = {n: tensors[n].to_sparse() for n, t in model.state_dict().items() if t.is_sparse}
    try:
        model.load_state_dict(tensors | sparse)
    except RuntimeError as error:
        problem = str(error).splitlines()[1].strip()[:200]
        raise UsageError(
            f"{path} does not fit the model: {problem}\nGive the model that was trained."
        ) from None
    return metadata


def load_built_in(place: str | os.PathLike[str]) -> nn.Module:
    path = weights_file(place)
    tensors, metadata = read_weights(path)
    if "ddp_model" not in metadata:
        raise UsageError(
            f"{path} does not hold a built-in model.\n"
            "Build your module, then: module.load_state_dict(safetensors.torch.load_file(path))"
        )
    fields = json.loads(metadata["ddp_model"])
    model = BuiltIn(Blueprint(**fields | {"input_shape": tuple(fields["input_shape"])}))
    model.load_state_dict(tensors)
    return model.eval()
