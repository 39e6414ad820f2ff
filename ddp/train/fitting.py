"""Makes the model, and proves on a few samples that it fits the data."""

import math

import torch
from torch import nn

from ddp.sync.batch_norm import spans_ranks
from ddp.sync.replicas import require_supported
from ddp.train import user_code
from ddp.train.data import inputs
from ddp.train.data.inputs import Presentation
from ddp.train.data.survey import Survey
from ddp.train.models import Blueprint, BuiltIn
from ddp.train.modes import evaluating
from ddp.train.task import labels_out_of_range
from ddp_watchdog.model.errors import UsageError

_MOST_CLASSES = 100_000


def built_in_model(name: str, survey: Survey) -> tuple[nn.Module, Presentation]:
    task, (saved, targets) = survey.task, survey.examples
    present = inputs.for_built_in_model(saved.shape[1:])
    if survey.tokens:
        present = Presentation("saved", torch.int64)
    examples = present(saved)
    shape = tuple(examples.shape[1:])
    if name in ("cnn", "resnet") and len(shape) != 3:
        raise UsageError(
            f"--model {name} takes images, but a sample has shape {list(saved.shape[1:])}.\n"
            "Save samples as (height, width) or (channels, height, width), or use --model mlp."
        )
    if task.per_position or (not task.classes and sum(side > 1 for side in task.shape) > 1):
        raise UsageError(
            f"--model {name} predicts one label or one row of floats, "
            f"but a sample's target has shape {list(task.shape)}.\n"
            "Save one label a sample, or give your own model: --model FILE.py:FUNCTION."
        )
    if max(task.classes, survey.tokens or 0) > _MOST_CLASSES * (10 if survey.tokens else 1):
        raise UsageError(
            f"--data: the labels or ids go up to {max(task.classes, survey.tokens or 0) - 1:,}.\n"
            "Number them from 0 without gaps; or if they are measurements, save them as floats."
        )
    model = BuiltIn(Blueprint(name, shape, task.classes or math.prod(task.shape), survey.tokens))
    model.calibrate(examples, None if task.classes else targets)
    return model, present


def own_model(text: str, survey: Survey, has_lone_sample: bool) -> tuple[nn.Module, Presentation]:
    model = user_code.call_function(text, "--model")
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"--model: {text} returned a {type(model).__name__}.\nMake it return a torch.nn.Module."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"--model: {text} has no trainable parameters.\nUnfreeze some.")
    require_supported((n, p) for n, p in model.named_parameters() if not nn.parameter.is_lazy(p))
    model.cpu()  # where the examples are
    if not model.training:  # as pretrained models often arrive
        model.train()
    present = _find_presentation(model, survey)
    for key, value in model.state_dict().items():
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"--model: {key} in its state_dict is not a tensor, so could not be saved.\n"
                "Keep that state in a buffer."
            )
    if has_lone_sample and not spans_ranks(model):
        _require_lone_sample_works(model, present(survey.examples[0][:1]))
    return model, present


def _find_presentation(model: nn.Module, survey: Survey) -> Presentation:
    task = survey.task
    # Five, which no one's channels number: a convolution may read a batch as one image.
    rows = torch.arange(5) % len(survey.examples[0])
    saved, targets = survey.examples[0][rows], task.targets(survey.examples[1][rows])
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
    refusals, failures = [], []
    with evaluating(model):
        for present in inputs.candidates(saved, dtype, embeds):
            try:
                scores = task.align(model(present(saved)), targets)
            except UsageError as error:
                refusals.append(error)
            except Exception as error:
                failures.append(user_code.describe_error(error))
            else:
                if task.classes and task.classes > scores.shape[1]:
                    raise labels_out_of_range(0, task.classes - 1, scores.shape[1])
                return present
    if refusals:
        raise refusals[0]
    raise UsageError(
        f"--model does not fit the data, whose samples have shape {list(saved.shape[1:])}. "
        f"It failed with {failures[0]}\nMake its first layers take that shape."
    )


def _require_lone_sample_works(model: nn.Module, sample: torch.Tensor) -> None:
    """Batch norm cannot train on one sample. Better to learn that now than at the epoch's end."""
    before = [buffer.clone() for buffer in model.buffers()]
    try:
        with torch.no_grad():
            model(sample)
    except Exception as error:
        raise UsageError(
            "A batch would leave a rank with a single sample, on which the model fails with "
            f"{user_code.describe_error(error)}\nChange --batch-size, or use fewer ranks."
        ) from None
    for buffer, value in zip(model.buffers(), before, strict=True):
        if not torch.equal(buffer, value):
            buffer.copy_(value)
