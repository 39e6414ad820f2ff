"""Writes one checkpoint in the background, with no MPI call.

Each rank writes its part and then a receipt. Rank 0 commits once it has every receipt, so a
checkpoint completes even while training is stalled.
"""

import os
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddp_launch.checkpoint_store import Store, part_name, sync, write_synced
from ddp_watchdog.system.fence import refuse_if_fenced_off
from ddp_watchdog.system.files import write_text

_RECEIPT = ".receipt"
_LONGEST_PAUSE_S = 0.5


@dataclass(frozen=True)
class Commit:
    """The work of the rank that completes a checkpoint."""

    store: Store
    manifest: dict[str, Any]
    keep: int
    companions: Sequence[Path]  # files that must be on disk before the checkpoint is
    enclosed: Mapping[str, bytes] = field(default_factory=dict)  # further files to put in it


class Write:
    """One checkpoint on its way to the disk."""

    def __init__(self, partial: Path, parts: Mapping[int, Any], commit: Commit | None) -> None:
        """`parts` has the content of each rank's file that this rank is to write."""
        self.partial = partial
        self._parts = dict(parts)
        self._commit = commit
        self.started = time.monotonic()
        self.problem = ""
        self.place: Path | None = None
        self.own_part_done = threading.Event()
        self.done = threading.Event()
        self._abandoned = threading.Event()
        threading.Thread(target=self._run, name="ddp-checkpoint", daemon=True).start()

    def _run(self) -> None:
        try:
            if self._parts:
                refuse_if_fenced_off()
                self.partial.mkdir(parents=True, exist_ok=True)
            while self._parts:
                rank, content = self._parts.popitem()
                digest = write_synced(self.partial / part_name(rank), content)
                del content  # the copy can be as large as the state
                write_text(self.partial / f"{rank}{_RECEIPT}", digest)
            self.own_part_done.set()
            if self._commit:
                self._finish(self._commit)
        except Exception as error:
            self.problem = getattr(error, "strerror", None) or str(error) or type(error).__name__
        finally:
            self._parts.clear()
            self.own_part_done.set()
            self.done.set()

    def _finish(self, commit: Commit) -> None:
        """Wait for every rank's receipt, which holds its file's checksum, and then commit."""
        ranks = commit.manifest["ranks"]
        pause_s = 0.001
        while sum(name.endswith(_RECEIPT) for name in os.listdir(self.partial)) < ranks:
            if self._abandoned.wait(pause_s):
                return
            pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)
            if pause_s == _LONGEST_PAUSE_S:
                os.utime(self.partial)  # makes NFS list the folder afresh
        sums = {}
        for rank in range(ranks):
            receipt = self.partial / f"{rank}{_RECEIPT}"
            sums[part_name(rank)] = receipt.read_text()
            receipt.unlink()
        for name, content in commit.enclosed.items():
            sums[name] = write_synced(self.partial / name, content)
        for companion in commit.companions:
            sync(companion)
        self.place = commit.store.commit(self.partial, commit.manifest, sums)
        commit.store.prune(commit.keep)

    def abandon(self) -> None:
        """Give up this checkpoint and delete its files. No rank may still be writing to them."""
        self._abandoned.set()
        self.done.wait()
        if self._commit:
            shutil.rmtree(self.partial, ignore_errors=True)
