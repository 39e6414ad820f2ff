"""Describes what a model must predict, and computes the usual loss for that."""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from ddp.comm.paths.devices import send_to
from ddp_watchdog.model.errors import UsageError

IGNORED = -100  # a position with this label does not count, as in PyTorch
ANY_LENGTH = (-1,)  # the shape of targets that are sequences of varying length
NO_TARGET = (0,)  # the shape of the target of a sample that has none


@dataclass(frozen=True)
class Task:
    """How a model's scores are compared with the targets.

    `raw_targets` are a batch's targets as the loader gives them, before any reshaping or shifting.
    """

    classes: int  # 0 for regression
    shape: tuple[int, ...]  # of one sample's labels or values
    one_hot: bool = False
    multilabel: bool = False
    next_token: bool = False  # each position predicts the label of the one after it
    scored: bool = True  # if not, only the user's own loss can judge the outputs

    def __str__(self) -> str:
        if not self.scored:
            return "judged by its loss alone"
        if self.next_token:
            return "predicting each next token"
        if self.multilabel:
            return f"{math.prod(self.shape)} labels, each yes or no"
        if not self.classes:
            return f"regression on {math.prod(self.shape)} float target(s)"
        if not self.shape:
            return f"{self.classes} classes"
        places = "position" if self.shape == ANY_LENGTH else f"of {list(self.shape)}"
        return f"{self.classes} classes at each {places}"

    @property
    def per_position(self) -> bool:
        """Whether a sample has several labels, such as one for each token or pixel."""
        return bool(self.classes and self.shape)

    def targets(self, raw_targets: torch.Tensor) -> torch.Tensor:
        """Convert a batch's targets to the class numbers or values that the loss takes."""
        if self.one_hot:
            return raw_targets.flatten(1).argmax(1)
        shaped = raw_targets
        if self.shape != ANY_LENGTH:
            shaped = raw_targets.reshape(len(raw_targets), *self.shape)
        if self.next_token:
            shaped = functional.pad(shaped.long()[:, 1:], (0, 1), value=IGNORED)
        return shaped.long() if self.classes else shaped

    def count(self, raw_targets: torch.Tensor) -> int:
        """Count the items that the mean loss is taken over: labels, values or samples."""
        if self.per_position:
            return int((self.targets(raw_targets) != IGNORED).sum())
        return raw_targets.numel() if self.scored and not self.classes else len(raw_targets)

    def loss_sum(self, scores: torch.Tensor, raw_targets: torch.Tensor) -> torch.Tensor:
        targets = self.targets(raw_targets)
        aligned = self.align(scores, targets)
        if not self.classes:
            values = send_to(aligned.device, targets.to(aligned.dtype))
            return functional.mse_loss(aligned, values, reduction="sum")
        labels = targets.flatten()
        counted = labels[labels != IGNORED] if self.per_position else labels
        if len(counted) and not 0 <= counted.min() <= counted.max() < aligned.shape[1]:
            raise labels_out_of_range(int(counted.min()), int(counted.max()), aligned.shape[1])
        return functional.cross_entropy(aligned, send_to(aligned.device, labels), reduction="sum")

    def align(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Reshape the scores to one row for each label, or for regression to the targets' shape."""
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        one_score_per_target = scores.squeeze().shape == targets.squeeze().shape
        if not self.classes:
            if one_score_per_target:
                return scores.reshape(targets.shape)
            fix = "Make them equal. If the targets are classes, save them as integers."
        else:
            if one_score_per_target and self.classes == 2:
                # A single score is the log odds of class 1, which equals the two scores (0, score).
                return functional.pad(scores.reshape(-1, 1), (1, 0))
            if scores.shape[:-1] == targets.shape:
                return scores.flatten(0, -2)
            if scores.ndim > 2 and scores.movedim(1, -1).shape[:-1] == targets.shape:
                return scores.movedim(1, -1).flatten(0, -2)
            fix = "Make it return one score for each class, or pass --task regression."
        raise UsageError(
            f"The model returned shape {list(scores.shape)} "
            f"for {'labels' if self.classes else 'float targets'} "
            f"of shape {list(targets.shape)}.\n{fix}"
        )


def labels_out_of_range(lowest: int, highest: int, outputs: int) -> UsageError:
    label = lowest if lowest < 0 else highest
    return UsageError(
        f"The data has label {label}, but the model has {outputs} outputs, "
        f"for labels 0 to {outputs - 1}.\n"
        "Number the classes from 0, and give the model one output for each."
    )
