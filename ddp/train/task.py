"""What the targets mean, and the usual loss for each meaning."""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from ddp.comm.paths.devices import send_to
from ddp_watchdog.model.errors import UsageError

IGNORED = -100  # a position with this label does not count, as in PyTorch
ANY_LENGTH = (-1,)  # as a shape
NO_TARGET = (0,)


@dataclass(frozen=True)
class Task:
    """How a model's scores are compared with the targets."""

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
        places = "position" if self.shape == ANY_LENGTH else f"of {list(self.shape)}"
        return f"{self.classes} classes" + f" at each {places}" * bool(self.shape)

    @property
    def per_position(self) -> bool:
        return bool(self.classes and self.shape)

    def targets(self, saved: torch.Tensor) -> torch.Tensor:
        if self.one_hot:
            return saved.flatten(1).argmax(1)
        shaped = saved if self.shape == ANY_LENGTH else saved.reshape(len(saved), *self.shape)
        if self.next_token:
            shaped = functional.pad(shaped.long()[:, 1:], (0, 1), value=IGNORED)
        return shaped.long() if self.classes else shaped

    def count(self, saved: torch.Tensor) -> int:
        """The denominator of the mean loss."""
        if self.per_position:
            return int((self.targets(saved) != IGNORED).sum())
        return saved.numel() if self.scored and not self.classes else len(saved)

    def loss_sum(self, scores: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        targets = self.targets(saved)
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
        """One row of scores for each label; or for regression, the targets' shape."""
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        one_each = scores.squeeze().shape == targets.squeeze().shape
        if not self.classes:
            if one_each:
                return scores.reshape(targets.shape)
            fix = "Make them equal. If the targets are classes, save them as integers."
        else:
            if one_each and self.classes == 2:
                # Beside a zero, cross-entropy takes a lone score for the log odds of a yes.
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
