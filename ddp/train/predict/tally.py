"""Measures predictions against the targets that the data has."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ddp.train.common.task import IGNORED, NO_TARGET
from ddp.train.data.spellings import UNKNOWN
from ddp.train.model.scores import Sums
from ddp.train.output.recipe import Recipe
from ddp_watchdog.report.phrases import counted


class Tally:
    """One rank's metrics.

    Any classes of a table that training lacked count as one further class, which is never
    predicted.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._task = task = recipe.task
        self.may_have_new_classes = recipe.reading.kind == "table" and bool(task.classes)
        classes = task.classes + 1 if self.may_have_new_classes else task.classes
        self._sums = Sums(replace(task, classes=classes))
        self.samples = self._of_new_classes = 0

    def add(self, scores: torch.Tensor, raw_targets: torch.Tensor) -> None:
        task = self._task
        self.samples += len(raw_targets)
        if not task.scored or raw_targets.shape[1:] == NO_TARGET:
            return
        rows = raw_targets.unsqueeze(-1).flatten(1).double()
        known = ~(rows.isnan().any(1) | (rows == IGNORED).all(1))
        if not known.any():
            return
        scores = scores[known]
        raw_targets = raw_targets[known]
        if not self.may_have_new_classes:
            self._sums.add(scores, raw_targets, task.loss_sum(scores, raw_targets).item())
            return
        trained, spare = task.align(scores, raw_targets).tensor_split([task.classes], dim=1)
        scores = torch.cat([trained, torch.full((len(raw_targets), 1), -torch.inf), spare], dim=1)
        self._of_new_classes += int((raw_targets == UNKNOWN).sum())
        self._sums.add(
            scores, raw_targets.where(raw_targets != UNKNOWN, task.classes), loss_sum=0.0
        )

    def take_in(self, others: Sequence["Tally"]) -> None:
        for other in others:
            self._sums.values += other._sums.values
            self.samples += other.samples
            self._of_new_classes += other._of_new_classes

    def describe(self) -> list[str]:
        if not (result := self._sums.result()).samples:
            return []
        lines = [f"On {counted(result.samples, 'sample')}: {'  '.join(result.phrases())}"]
        if new := self._of_new_classes:
            lines.append(f"Counted as wrong: {new:,} of a class that training lacked.")
        if unscored := self.samples - result.samples:
            lines.append(f"Not counted: {unscored:,} with no known target.")
        return lines
