"""The loss and the accuracy, for classification and for regression."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from ddp.comm.gpus import send_to
from ddp_watchdog.model.errors import UsageError

IGNORED = -100  # a position with this label does not count, as in PyTorch


@dataclass(frozen=True)
class Task:
    """What the targets mean, and how outputs are scored against them."""

    classes: int  # 0 for regression
    shape: tuple[int, ...]  # of one sample's labels or values
    one_hot: bool = False

    def __str__(self) -> str:
        if not self.classes:
            return f"regression on {torch.Size(self.shape).numel()} float target(s)"
        return f"{self.classes} classes" + (f" at each of {list(self.shape)}" if self.shape else "")

    @property
    def per_position(self) -> bool:
        return bool(self.classes and self.shape)

    def targets(self, saved: torch.Tensor) -> torch.Tensor:
        if self.one_hot:
            return saved.flatten(1).argmax(1)
        shaped = saved.reshape(len(saved), *self.shape)
        return shaped.long() if self.classes else shaped

    def count(self, targets: torch.Tensor) -> int:
        """The denominator of the mean loss."""
        return int((targets != IGNORED).sum()) if self.per_position else targets.numel()

    def loss_sum(self, outputs: object, targets: torch.Tensor) -> torch.Tensor:
        aligned = self.align(outputs, targets)
        if not self.classes:
            values = send_to(aligned.device, targets.to(aligned.dtype))
            return functional.mse_loss(aligned, values, reduction="sum")
        labels = targets.flatten()
        counted = labels[labels != IGNORED] if self.per_position else labels
        if len(counted) and not 0 <= counted.min() <= counted.max() < aligned.shape[1]:
            raise labels_out_of_range(int(counted.min()), int(counted.max()), aligned.shape[1])
        return functional.cross_entropy(aligned, send_to(aligned.device, labels), reduction="sum")

    def correct(self, outputs: object, targets: torch.Tensor) -> int:
        return int(
            (self.align(outputs, targets).argmax(1).to(targets.device) == targets.flatten()).sum()
        )

    def align(self, outputs: object, targets: torch.Tensor) -> torch.Tensor:
        """One row of scores for each label; or for regression, the targets' shape."""
        outputs = getattr(outputs, "logits", outputs)
        if not isinstance(outputs, torch.Tensor):
            raise UsageError(
                f"The model returned a {type(outputs).__name__}.\nMake it return one tensor."
            )
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if not self.classes:
            if outputs.squeeze().shape == targets.squeeze().shape:
                return outputs.reshape(targets.shape)
            fix = "Make them equal. If the targets are classes, save them as integers."
        else:
            if outputs.shape[:-1] == targets.shape:
                return outputs.flatten(0, -2)
            if outputs.ndim > 2 and outputs.movedim(1, -1).shape[:-1] == targets.shape:
                return outputs.movedim(1, -1).flatten(0, -2)
            fix = "Make it return one score for each class. For regression, save floats."
        raise UsageError(
            f"The model returned shape {list(outputs.shape)} "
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
