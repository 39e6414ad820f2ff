"""The metrics that suit a task, from sums that ranks can add together."""

import math
from dataclasses import dataclass

import torch

from ddp.train.common.task import IGNORED, Task

MOST_CONFUSED_CLASSES = 100
_SHARES = {"accuracy": "accuracy", "f1": "F1"}
_AMOUNTS = {"perplexity": "perplexity", "rmse": "RMSE", "mae": "MAE", "r2": "R2"}


@dataclass(frozen=True)
class Evaluation:
    """The figures of one pass over a held-out set."""

    loss: float
    samples: int
    metrics: dict[str, float]
    confusion: list[list[int]]  # a row for each true class; empty if there are too many

    def __str__(self) -> str:
        return "  ".join([f"loss {self.loss:.4g}", *self.phrases()])

    @property
    def brief(self) -> str:
        return "  ".join([f"loss {self.loss:.4g}", *self.phrases()[: "accuracy" in self.metrics]])

    def phrases(self) -> list[str]:
        return [
            f"{_SHARES[name]} {value:.2%}" if name in _SHARES else f"{_AMOUNTS[name]} {value:.4g}"
            for name, value in self.metrics.items()
        ]


class Sums:
    """All of them lie in `values`, for one allreduce."""

    def __init__(self, task: Task) -> None:
        self._task = task
        confused = task.scored and not task.next_token and task.classes <= MOST_CONFUSED_CLASSES
        self._classes = task.classes * confused
        columns = math.prod(task.shape) if task.scored and not task.classes else 0
        self.values = torch.zeros(6 + self._classes**2 + 2 * columns, dtype=torch.float64)
        self._totals, self._confusion, self._moments = self.values.split(
            [6, self._classes**2, 2 * columns]
        )

    def add(self, scores: torch.Tensor | None, saved: torch.Tensor, loss_sum: float) -> None:
        task, right, absolute, squared = self._task, 0, 0.0, 0.0
        if scores is not None:
            aligned = task.align(scores, targets := task.targets(saved))
            if task.classes:
                labels, guesses = targets.flatten(), aligned.argmax(1).cpu()
                right = int((guesses == labels).sum())
                if size := self._classes:
                    cells = (labels * size + guesses)[(labels != IGNORED) & (guesses < size)]
                    self._confusion += cells.bincount(minlength=size * size)
            else:
                errors = aligned.cpu().double() - targets
                absolute, squared = errors.abs().sum().item(), errors.square().sum().item()
                rows = targets.double().reshape(len(targets), -1)
                self._moments += torch.cat([rows.sum(0), rows.square().sum(0)])
        sums = [loss_sum, task.count(saved), len(saved), right, absolute, squared]
        self._totals += torch.tensor(sums, dtype=torch.float64)

    def result(self) -> Evaluation:
        task, samples = self._task, int(self._totals[2])
        loss, _, _, accuracy, absolute, squared = (self._totals / self._totals[1]).tolist()
        confusion = self._confusion.view(self._classes, self._classes)
        metrics: dict[str, float] = {}
        if task.scored and task.classes:
            metrics["accuracy"] = accuracy
            if task.next_token:
                metrics["perplexity"] = torch.tensor(loss).exp().item()
            if self._classes:
                each = 2 * confusion.diag() / (confusion.sum(0) + confusion.sum(1))
                metrics["f1"] = (each[1] if task.multilabel else each.nanmean()).item()
        elif task.scored:
            means, squares = self._moments.view(2, -1) / samples
            explained = 1 - squared / (squares - means.square()).mean()
            metrics = {"rmse": math.sqrt(squared), "mae": absolute, "r2": explained.item()}
        return Evaluation(loss, samples, metrics, confusion.long().tolist())
