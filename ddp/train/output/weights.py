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

from ddp.train.models import Blueprint, BuiltIn
from ddp.train.output.run_folder import WEIGHTS_NAME
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_difference

FORMAT = 1


def save_weights(model: nn.Module, path: Path) -> None:
    """The file is whole or absent."""
    metadata = {"format": "pt", "ddp_format": str(FORMAT)}  # other libraries look for "pt"
    if isinstance(model, BuiltIn):
        metadata["ddp_model"] = json.dumps(asdict(model.blueprint))
    # Copies, so that tied weights are stored under each name and load strictly.
    tensors = {
        key: value.to_dense().cpu().clone(memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
    }
    aside = path.with_name(f".{path.name}.partial")
    try:
        aside.touch()
        mode = aside.stat().st_mode  # safetensors ignores the umask
        safetensors.torch.save_file(tensors, aside, metadata)
        aside.chmod(mode)
        with aside.open("r+b") as file:
            _order_metadata(file)
            os.fsync(file.fileno())
        aside.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot write {path}: {error}.\nFree some space there.") from None
    finally:
        aside.unlink(missing_ok=True)


def _order_metadata(file: BinaryIO) -> None:
    """The library writes it in a random order. Equal weights should give equal files."""
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(length))
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    if len(text) <= length:
        file.seek(8)
        file.write(text.ljust(length))
        file.flush()


def _weights_file(place: str | os.PathLike[str]) -> Path:
    return Path(place, WEIGHTS_NAME) if Path(place).is_dir() else Path(place)


def initialise_from(model: nn.Module, place: str) -> None:
    path = _weights_file(os.path.expanduser(place))
    try:
        given = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(
            f"--init-from: cannot read {path}: {error}.\n"
            "Give a safetensors file, such as another run's model.safetensors."
        ) from None
    own = model.state_dict()
    # Other libraries store tied weights under only one of their names.
    stored = {
        own[name].untyped_storage().data_ptr()
        for name in given
        if name in own and not own[name].is_sparse
    }
    needed = {
        name: value
        for name, value in own.items()
        if name in given or value.is_sparse or value.untyped_storage().data_ptr() not in stored
    }
    shapes = ({name: str(list(t.shape)) for name, t in side.items()} for side in (given, needed))
    if difference := first_difference(*shapes):
        raise UsageError(
            f"--init-from: {path} is of a different model: {difference}.\n"
            "Give the --model, and data of the shape, that it was trained with."
        )
    model.load_state_dict(given, strict=False)


def load_built_in(place: str | os.PathLike[str]) -> nn.Module:
    path = _weights_file(place)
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
