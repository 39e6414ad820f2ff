"""A rank's side of a slot, the file in memory that `ddp_launch.helper.slots` describes."""

import mmap
import os

import torch

from ddp.checkpoint.snapshot import Places, Tensors, copy_all, views_of
from ddp_watchdog.report.phrases import size_text
from ddp_watchdog.system.memory import free_bytes

SLACK_BYTES = 4096  # room for the header and the manifest to grow
STEP_BYTES = 8  # the first field of the slot's header


class Slot:
    """Holds one copy of a rank's state. It takes no memory until it is first written."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("ddp-backup")
        self._memory: mmap.mmap | None = None
        self._views: list[torch.Tensor] = []
        self._views_are_for: object = None

    def begin(self, size: int) -> mmap.mmap:
        """Mark the slot as empty, so that the helper never takes half a copy, and make room."""
        if not self._memory or len(self._memory) < size:
            if self._memory and 2 * (size - len(self._memory)) > free_bytes():
                raise OSError(f"it has grown to {size_text(size)}, with too little free")
            os.posix_fallocate(self.descriptor, 0, size + SLACK_BYTES)
            self._memory = mmap.mmap(self.descriptor, size + SLACK_BYTES)
            self._memory.madvise(mmap.MADV_DONTFORK)  # or a stray worker would keep it alive
            self._views_are_for = None
        self.complete(0)
        return self._memory

    def fill(self, tensors: Tensors, places: Places, form: list[object]) -> None:
        """Copy each tensor to its place. `form` is what `form_of` gives for the tensors."""
        assert self._memory
        if (wanted := (places, form)) != self._views_are_for:
            self._views = views_of(tensors, places, self._memory)
            self._views_are_for = wanted
        copy_all(self._views, tensors)

    def complete(self, step: int) -> None:
        assert self._memory
        self._memory[:STEP_BYTES] = step.to_bytes(STEP_BYTES, "little")
