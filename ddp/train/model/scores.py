"""Computes the metrics that suit a task, from sums that the ranks can add together."""

import math
from dataclasses import dataclass

import torch

from ddp.train.common.task import IGNORED, Task

MOST_CONFUSED_CLASSES = 100
_TOTALS = 6  # in the order of `Sums.add`
# What the output calls each metric.
_PERCENTAGES = {"accuracy": "accuracy", "f1": "F1"}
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
        """The loss, and the accuracy if there is one, for the line that ends an epoch."""
        loss = f"loss {self.loss:.4g}"
        if "accuracy" not in self.metrics:
            return loss
        return f"{loss}  accuracy {self.metrics['accuracy']:.2%}"

    def phrases(self) -> list[str]:
        return [
            f"{_PERCENTAGES[name]} {value:.2%}"
            if name in _PERCENTAGES
            else f"{_AMOUNTS[name]} {value:.4g}"
            for name, value in self.metrics.items()
        ]


class Sums:
    """Running sums over a held-out set. They all lie in `values`, so one allreduce adds them."""

    def __init__(self, task: Task) -> None:
        self._task = task
        has_matrix = task.scored and not task.next_token and task.classes <= MOST_CONFUSED_CLASSES
        self._matrix_side = task.classes if has_matrix else 0
        columns = math.prod(task.shape) if task.scored and not task.classes else 0
        sizes = [_TOTALS, self._matrix_side**2, 2 * columns]
        self.values = torch.zeros(sum(sizes), dtype=torch.float64)
        # The moments are the sum of each column of regression targets, then that of its squares.
        self._totals, self._confusion, self._moments = self.values.split(sizes)

    def add(self, scores: torch.Tensor | None, raw_targets: torch.Tensor, loss_sum: float) -> None:
        """Add one batch. `scores` is None if only the loss can judge the model's outputs."""
        task = self._task
        correct = 0
        absolute_error = squared_error = 0.0
        if scores is not None:
            targets = task.targets(raw_targets)
            aligned = task.align(scores, targets)
            if task.classes:
                labels = targets.flatten()
                guesses = aligned.argmax(1).cpu()
                correct = int((guesses == labels).sum())
                self._add_to_confusion(labels, guesses)
            else:
                errors = aligned.cpu().double() - targets
                absolute_error = errors.abs().sum().item()
                squared_error = errors.square().sum().item()
                rows = targets.double().reshape(len(targets), -1)
                self._moments += torch.cat([rows.sum(0), rows.square().sum(0)])
        items = task.count(raw_targets)
        totals = [loss_sum, items, len(raw_targets), correct, absolute_error, squared_error]
        self._totals += torch.tensor(totals, dtype=torch.float64)

    def _add_to_confusion(self, labels: torch.Tensor, guesses: torch.Tensor) -> None:
        if side := self._matrix_side:
            cells = (labels * side + guesses)[(labels != IGNORED) & (guesses < side)]
            self._confusion += cells.bincount(minlength=side * side)

    def result(self) -> Evaluation:
        task = self._task
        # These stay tensors, so that an empty set gives NaN and not a ZeroDivisionError.
        loss_sum, items, samples, correct, absolute_error, squared_error = self._totals
        loss = loss_sum / items
        confusion = self._confusion.view(self._matrix_side, self._matrix_side)
        metrics: dict[str, float] = {}
        if task.scored and task.classes:
            metrics["accuracy"] = (correct / items).item()
            if task.next_token:
                metrics["perplexity"] = loss.float().exp().item()
            if self._matrix_side:
                f1_by_class = 2 * confusion.diag() / (confusion.sum(0) + confusion.sum(1))
                # Of labels that are each yes or no, the usual F1 is that of yes, which is class 1.
                f1 = f1_by_class[1] if task.multilabel else f1_by_class.nanmean()
                metrics["f1"] = f1.item()
        elif task.scored:
            means, mean_squares = self._moments.view(2, -1) / int(samples)
            variance = (mean_squares - means.square()).mean()
            mse = (squared_error / items).item()
            metrics["rmse"] = math.sqrt(mse)
            metrics["mae"] = (absolute_error / items).item()
            metrics["r2"] = (1 - mse / variance).item()
        return Evaluation(loss.item(), int(samples), metrics, confusion.long().tolist())
