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
    """Follows the validation loss, and saves the weights whenever it is the lowest so far.

    It has no state in a checkpoint: a resumed run replays the evaluations in `metrics.jsonl`.
    """

    def __init__(self, world: Group, run_dir: Path, patience: int | None) -> None:
        self._world = world
        self._patience = patience or math.inf
        self.path = run_dir / BEST_NAME
        self._loss = math.inf
        self._epochs_since_best = 0

    @property
    def exists(self) -> bool:
        return self._loss < math.inf

    @property
    def out_of_patience(self) -> bool:
        return self._epochs_since_best >= self._patience

    def replay(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Collective. Record the earlier validation losses, which rank 0 gives as `rows`.

        They do not count if rank 0 cannot see the best weights, as after a move to another host.
        """
        kept = self._world.rank == 0 and self.path.exists()
        losses = [row["loss"] for row in rows] if kept else []
        for loss in self._world.exchange(losses, "validation losses")[0]:
            self._record(math.nan if loss is None else loss)

    def consider(self, module: nn.Module, loss: float, epoch: int) -> None:
        """Collective. Record an epoch's validation loss, and save the weights if it is the best."""
        if self._record(loss):
            with together(self._world, "save best weights"):
                if self._world.rank == 0:
                    save_weights(module, self.path, epoch)

    def _record(self, loss: float) -> bool:
        """Return whether this loss is the lowest so far."""
        if loss < self._loss:
            self._loss = loss
            self._epochs_since_best = 0
            return True
        self._epochs_since_best += 1
        return False

    def restore(self, module: nn.Module) -> int:
        """Collective. Load the best weights on every rank. Only rank 0 gets their epoch back."""
        epoch = 0
        with together(self._world, "load best weights"):
            if self._world.rank == 0:
                epoch = int(load_weights(module, self.path)["ddp_epoch"])
        copy_from(self._world, 0, module.state_dict().items())
        return epoch
