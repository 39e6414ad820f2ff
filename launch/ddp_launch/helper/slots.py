"""The memory in which a rank leaves a copy of its state, for its host's helper to read.

A slot is a file in memory with no name, so the kernel frees it once both have gone. It starts with
`HEADER`. The rank's part of a checkpoint follows at `START`, and on rank 0 the manifest after that.
A rank's partner on another host keeps the same bytes in slots of its own.
"""

import os
import struct
from dataclasses import dataclass

HEADER = struct.Struct("3q")  # the step, or 0 while it is written; the sizes of part and manifest
START = 64


@dataclass(frozen=True)
class Owner:
    """Whose state a slot holds, and where its checkpoints go."""

    folder: str
    rank: int
    ranks: int
    # Files that belong with the checkpoints, such as the metrics: the place of each, and that of
    # this host's copy.
    companions: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Extent:
    """A range of bytes in a file. The path is valid only for the helper that reported it."""

    path: str
    start: int
    size: int


@dataclass(frozen=True)
class Copy:
    """A rank's whole state after one step."""

    owner: Owner
    step: int
    part: tuple[Extent, ...]
    manifest: Extent


def copy_in(descriptor: int, owner: Owner) -> Copy | None:
    """Describe the copy in a slot. Return None if it is empty, or its rank died while writing."""
    header = os.pread(descriptor, HEADER.size, 0)
    step, part, manifest = HEADER.unpack(header) if header else (0, 0, 0)
    path = f"/proc/self/fd/{descriptor}"
    if not step:
        return None
    return Copy(owner, step, (Extent(path, START, part),), Extent(path, START + part, manifest))
