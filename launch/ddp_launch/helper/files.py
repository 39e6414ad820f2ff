"""What a helper does with its host's files, when the launching host asks."""

import base64
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ddp_launch.checkpoint_store import Store
from ddp_launch.helper.slots import Extent
from ddp_watchdog.model.log import ignoring

CHUNK_BYTES = 256 << 10
Fields = dict[str, Any]  # of an `Extent`


def chunks_of(extent: Extent) -> Iterator[Extent]:
    for offset in range(0, extent.size, CHUNK_BYTES):
        yield Extent(extent.path, extent.start + offset, min(CHUNK_BYTES, extent.size - offset))


def _bytes(extent: Extent) -> bytes:
    with open(extent.path, "rb") as file:
        if len(content := os.pread(file.fileno(), extent.size, extent.start)) < extent.size:
            raise OSError(f"{extent.path} has shrunk")
        return content


def listing(folder: str) -> dict[str, tuple[int, int]]:
    """Return the size and modification time of each file directly in the folder."""
    with ignoring(OSError):
        files = (e for e in os.scandir(folder) if e.is_file() and not e.name.startswith("."))
        return {entry.name: (entry.stat().st_size, entry.stat().st_mtime_ns) for entry in files}
    return {}


def read(extent: Fields) -> str:
    return base64.b64encode(_bytes(Extent(**extent))).decode()


def append(path: str, chunk: str) -> None:
    with open(path, "ab") as file:
        file.write(base64.b64decode(chunk))


def replace(source: str, path: str) -> None:
    os.replace(source, path)


def begin_checkpoint(folder: str, step: int) -> str | None:
    """Make a folder to write a checkpoint in. Return None if a good one is at least as new."""
    if Store(Path(folder)).has_step(step):
        return None
    (partial := Path(folder, f".step-{step}-{uuid.uuid4().hex}.partial")).mkdir(parents=True)
    return str(partial)


def write_part(extents: Sequence[Fields], path: str) -> str | None:
    """Write a rank's part, and return its checksum, or None if this host lacks the folder."""
    if not Path(path).parent.is_dir():
        return None
    digest = hashlib.sha256()
    with open(path, "wb") as file:
        for chunk in (chunk for fields in extents for chunk in chunks_of(Extent(**fields))):
            file.write(content := _bytes(chunk))
            digest.update(content)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def commit_checkpoint(partial: str, manifest: str, sums: dict[str, str]) -> str:
    store = Store(Path(partial).parent)
    return str(store.commit_recovered(Path(partial), json.loads(base64.b64decode(manifest)), sums))


def abandon_checkpoint(partial: str) -> None:
    shutil.rmtree(partial, ignore_errors=True)


HANDLERS: dict[str, Any] = {
    handler.__name__: handler
    for handler in (
        listing,
        read,
        append,
        replace,
        begin_checkpoint,
        write_part,
        commit_checkpoint,
        abandon_checkpoint,
    )
}
