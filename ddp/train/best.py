"""Keeps the weights with the lowest validation loss, and knows when to stop early."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ddp.comm.core.agreement import together
from ddp.comm.core.group import Group
from ddp.sync.replicas import copy_from
from ddp.train.output.run_folder import BEST_NAME
from ddp.train.output.weights import load_weights, save_weights


class Best:
    """It has no state in a checkpoint: a resumed run learns it from its logged evaluations."""

    def __init__(self, world: Group, run_dir: Path, patience: int | None) -> None:
        self._world, self._patience, self.path = world, patience or math.inf, run_dir / BEST_NAME
        self._loss, self._stale = math.inf, 0

    @property
    def exists(self) -> bool:
        return self._loss < math.inf

    @property
    def out_of_patience(self) -> bool:
        return self._stale >= self._patience

    def recall(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Collective. From rank 0's rows, unless the best weights stayed on another host."""
        kept = self._world.rank == 0 and self.path.exists()
        losses = [row["loss"] for row in rows] if kept else []
        for loss in self._world.exchange(losses, "validation losses")[0]:
            self._count(math.nan if loss is None else loss)

    def consider(self, module: nn.Module, loss: float, epoch: int) -> None:
        """Collective."""
        if self._count(loss):
            with together(self._world, "save best weights"):
                if self._world.rank == 0:
                    save_weights(module, self.path, epoch)

    def _count(self, loss: float) -> bool:
        if improved := loss < self._loss:
            self._loss = loss
        self._stale = 0 if improved else self._stale + 1
        return improved

    def restore(self, module: nn.Module) -> int:
        """Collective. Returns the weights' epoch, on rank 0."""
        epoch = 0
        with together(self._world, "load best weights"):
            if self._world.rank == 0:
                epoch = int(load_weights(module, self.path)["ddp_epoch"])
        copy_from(self._world, 0, module.state_dict().items())
        return epoch
