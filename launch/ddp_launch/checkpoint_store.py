"""The folder of checkpoints. Each is a folder that is whole or absent, and lists its checksums."""

import hashlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.fence import refuse_if_fenced_off

FORMAT = 2
MANIFEST = "checkpoint.json"
COPIES = "copies"  # the folder for a second copy, on a host that does not see rank 0's folder
_SUMS = "SHA256SUMS"
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_RECOVERED = "recovered"
_CHUNK_BYTES = 8 << 20


def part_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def write_synced(path: Path, content: Any) -> str:
    """Write a bytes-like object to the file, flush it to disk, and return its checksum."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return hashlib.sha256(content).hexdigest()


def sync(path: Path) -> None:
    with ignoring(OSError):  # not every file system can sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Store:
    """Reads and changes a folder of checkpoints.

    Only rank 0 may change it, while it holds the lock, and `ddp run` once the ranks have gone.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damage: dict[Path, str] = {}  # of those examined; empty for a good one

    def newest_first(self) -> Iterator[Path]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        found = [match for name in names if (match := _NAME.fullmatch(name))]
        found.sort(key=lambda match: (int(match[1]), int(match[2] or 0)), reverse=True)
        return (self.folder / match[0] for match in found)

    def damage(self, checkpoint: Path) -> str:
        """Return what is wrong with the checkpoint, or "" if it is good."""
        if checkpoint not in self._damage:
            self._damage[checkpoint] = _examine(checkpoint)
        return self._damage[checkpoint]

    def clear_partial(self) -> None:
        for partial in list(self.folder.glob(".*.partial")):
            refuse_if_fenced_off()
            shutil.rmtree(partial, ignore_errors=True)

    def commit(self, partial: Path, manifest: dict[str, Any], sums: Mapping[str, str]) -> Path:
        """Add the manifest and the checksums to a partial folder, and rename it into place."""
        text = json.dumps({"format": FORMAT} | manifest)
        sums = {**sums, MANIFEST: write_synced(partial / MANIFEST, f"{text}\n".encode())}
        lines = "".join(f"{digest}  {name}\n" for name, digest in sums.items())
        write_synced(partial / _SUMS, lines.encode())
        sync(partial)
        # A damaged checkpoint of the same step is never replaced, so the new one gets a suffix.
        suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
        places = (self.folder / f"step-{manifest['step']:08}{suffix}" for suffix in suffixes)
        place = next(place for place in places if not os.path.lexists(place))
        refuse_if_fenced_off()
        try:
            partial.rename(place)
        except OSError:
            if not place.exists():  # NFS can succeed and yet report failure
                raise
        sync(self.folder)
        self._damage[place] = ""
        return place

    def has_step(self, step: int) -> bool:
        """Whether a good checkpoint is of that step, or a later one."""
        as_new = (path for path in self.newest_first() if step_of(path) >= step)
        return any(not self.damage(checkpoint) for checkpoint in as_new)

    def commit_recovered(
        self, partial: Path, manifest: dict[str, Any], sums: Mapping[str, str]
    ) -> Path:
        """Commit the state that a failed job left in memory, and remove earlier recovered ones."""
        earlier = list(self.newest_first())
        place = self.commit(partial, manifest | {_RECOVERED: True}, sums)
        for checkpoint in earlier:
            with ignoring(OSError, ValueError, AttributeError):
                if read_manifest(checkpoint).get(_RECOVERED):
                    self._remove(checkpoint)
        return place

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep` good checkpoints. Damaged ones are left alone."""
        if len(everything := list(self.newest_first())) <= keep:
            return
        good = [checkpoint for checkpoint in everything if not self.damage(checkpoint)]
        for checkpoint in good[keep:]:
            with ignoring(OSError):
                self._remove(checkpoint)

    def _remove(self, checkpoint: Path) -> None:
        refuse_if_fenced_off()
        shutil.rmtree(checkpoint.rename(self.folder / f".{uuid.uuid4().hex}.partial"))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step-"))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((checkpoint / MANIFEST).read_text())
    return manifest


def _examine(checkpoint: Path) -> str:
    try:
        manifest = read_manifest(checkpoint)
        if manifest["format"] > FORMAT:
            raise UsageError(f"{checkpoint} was written by a later mpi-ddp.\nUpgrade mpi-ddp.")
        lines = (checkpoint / _SUMS).read_text().splitlines()
        sums = {name: digest for digest, name in map(str.split, lines)}
        for name in (MANIFEST, *map(part_name, range(manifest["ranks"]))):
            if _checksum(checkpoint / name) != sums.get(name):
                return f"{name} does not match its checksum"
    except OSError as error:
        return f"{Path(error.filename or checkpoint).name}: {error.strerror}"
    except (ValueError, LookupError, TypeError):
        return f"{MANIFEST} or {_SUMS} is garbled"
    return ""


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
