"""Makes the model, and checks on a few samples that it fits the data."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ddp.sync.batch_norm import spans_ranks
from ddp.sync.replicas import require_supported
from ddp.train.common import user_code
from ddp.train.common.options import Options
from ddp.train.common.reading import Reading
from ddp.train.common.task import ANY_LENGTH, Task, labels_out_of_range
from ddp.train.data import inputs
from ddp.train.data.collating import IDS, Pair
from ddp.train.data.inputs import Presentation, tensors_of
from ddp.train.data.lengths import MASK
from ddp.train.data.survey import Survey
from ddp.train.model import next_token, padding, pretrained
from ddp.train.model.models import Blueprint, BuiltIn
from ddp.train.model.modes import evaluating
from ddp.train.model.objective import LossFunction, Objective, loss_in, scores_in
from ddp.train.model.probing import PROBE_SAMPLES
from ddp_watchdog.model.errors import UsageError

_MOST_CLASSES = 100_000
_MOST_TOKENS = 1_000_000


class Fitted(NamedTuple):
    """A model, and how to give it the data."""

    model: nn.Module
    objective: Objective
    padding_id: int
    notes: dict[str, str]  # for the header


def make_model(options: Options, survey: Survey, reading: Reading, has_lone_sample: bool) -> Fitted:
    """Make the model that --model names, and find how to call it and compute its loss.

    `has_lone_sample` says that some forward pass will get exactly one sample.
    """
    function = user_code.load_loss(options.loss) if options.loss else None
    examples = survey.examples
    notes: dict[str, str] = {}
    if options.built_in:
        model, objective = _built_in_model(options.model, survey, reading)
    elif options.pretrained:
        model, notes = pretrained.load_model(options.pretrained, reading)
        presentation = Presentation("saved", "float32", passing="by name", fields=(IDS, MASK))
        objective = Objective(survey.task, presentation)
    else:
        model = _own_model(options.model, padding.is_needed(examples))
        objective = _find_objective(model, survey, function)
        _require_storable(model)
        if has_lone_sample and not spans_ranks(model):
            _require_lone_sample_works(model, objective, examples.batch(1))
    objective = replace(objective, function=function)
    trial = "Trying the model and --loss" if function else "Trying the model"
    with user_code.reporting_failure_of(trial):
        if not options.task:
            objective = next_token.adapt_objective(
                model, objective, examples.batch(PROBE_SAMPLES), options.model
            )
        padding_id, objective = padding.choose(model, objective, examples)
    if objective.presentation.unpadded:
        notes["padding"] = (
            "none, since it would change this model's results; each length gets a call of its own"
        )
    return Fitted(model, objective, padding_id, notes)


def _built_in_model(name: str, survey: Survey, reading: Reading) -> tuple[nn.Module, Objective]:
    task = survey.task
    fields, targets = survey.examples.batch()
    if isinstance(fields, dict) and len(fields) > 1:
        raise UsageError(
            f"--model {name} takes one tensor, but a sample has {', '.join(fields)}.\n"
            "Leave out the others with --ignore, or give your own model: --model FILE.py:FUNCTION."
        )
    raw_inputs = tensors_of(fields)[0]
    if survey.tokens:
        presentation = Presentation("saved", "int64")
    else:
        presentation = inputs.for_built_in_model(raw_inputs.shape[1:])
    examples = presentation(raw_inputs)
    shape = tuple(examples.shape[1:])
    if name in ("cnn", "resnet") and len(shape) != 3:
        raise UsageError(
            f"--model {name} takes images, but a sample has shape {list(raw_inputs.shape[1:])}.\n"
            "Save samples as (height, width) or (channels, height, width), or use --model mlp."
        )
    is_row = task.scored and task.shape != ANY_LENGTH and sum(side > 1 for side in task.shape) < 2
    task = replace(task, multilabel=task.per_position and task.classes == 2)
    if not is_row or (task.per_position and not task.multilabel):
        raise UsageError(
            f"--model {name} predicts one label, or one row of floats or of 0 and 1, "
            f"but a sample's target has shape {list(targets.shape[1:])}.\n"
            "Save one label a sample, or give your own model: --model FILE.py:FUNCTION."
        )
    count = max(task.classes, survey.tokens or 0)
    if count > (_MOST_TOKENS if survey.tokens else _MOST_CLASSES):
        raise UsageError(
            f"--data: the labels or ids go up to {count - 1:,}.\n"
            "Number them from 0 without gaps; or if they are measurements, pass --task regression."
        )
    outputs = math.prod(task.shape) if task.multilabel or not task.classes else task.classes
    model = BuiltIn(Blueprint(name, shape, outputs, survey.tokens))
    # A table's numbers are standardised already, and its rare categories should stay small.
    model.calibrate(
        inputs=None if reading.columns else examples,
        regression_targets=None if task.classes else targets,
    )
    return model, Objective(task, presentation)


def _own_model(text: str, pads: bool) -> nn.Module:
    model = user_code.make_module(text, pads)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"--model: {text} has no trainable parameters.\nUnfreeze some.")
    require_supported((n, p) for n, p in model.named_parameters() if not nn.parameter.is_lazy(p))
    model.cpu()  # where the examples are
    if not model.training:  # as pretrained models often arrive
        model.train()
    return model


def _require_storable(model: nn.Module) -> None:
    for key, value in model.state_dict().items():
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"--model: {key} in its state_dict is not a tensor, so could not be saved.\n"
                "Keep that state in a buffer."
            )


def _find_objective(model: nn.Module, survey: Survey, function: LossFunction | None) -> Objective:
    """Try each way of passing a batch to the user's model, and keep the first that works."""
    examples = survey.examples
    fields, targets = examples.batch(PROBE_SAMPLES)
    target_key = examples.collate.target_key(examples.samples[0])
    refusals: list[UsageError] = []
    failures: dict[Presentation, Exception] = {}
    with evaluating(model):
        for presentation in inputs.candidates(model, fields, target_key):
            try:
                outputs = presentation.call(model, fields, targets)
                if presentation.targets_as and not _has_usable_loss(outputs, target_key):
                    continue
                return _objective_for(survey.task, presentation, outputs, targets, function)
            except UsageError as error:
                refusals.append(error)
            except Exception as error:
                failures[presentation] = error
    if refusals:
        raise refusals[0]
    # Show the first failure of a call without the targets, since most models take none.
    first = failures[min(failures, key=lambda way: bool(way.targets_as))]
    shapes = " and ".join(str(list(tensor.shape[1:])) for tensor in tensors_of(fields))
    raise UsageError(
        f"--model does not fit the data, whose samples have shape {shapes}. "
        f"It failed with {user_code.describe_error(first)}\nMake its first layers take that shape."
    )


def _has_usable_loss(outputs: Any, target_key: str) -> bool:
    """Whether a model that was given the targets returned a loss that can be trained on."""
    if loss_in(outputs) is None:
        return False
    # Hugging Face's models shift their labels. Where a sample is an (input, target) pair, and so
    # has no key for its target, the labels may be shifted already.
    return bool(target_key) or not hasattr(outputs, "logits")


def _objective_for(
    task: Task, presentation: Presentation, outputs: Any, targets: torch.Tensor, function: object
) -> Objective:
    """Decide from the model's outputs where the loss comes from, and what can be measured."""
    # A model that was not given the targets cannot have computed their loss, whatever it returns.
    from_model = loss_in(outputs) is not None and (bool(presentation.targets_as) or not task.scored)
    if not (task.scored or from_model or function):
        raise UsageError(
            "--data: the samples have no target of one shape, and the model returns no loss.\n"
            "Name the target's key with --target, give --loss, or return the model's loss."
        )
    try:
        scores = scores_in(outputs)
        aligned = task.align(scores, task.targets(targets)) if task.scored else scores
    except UsageError:
        if not (from_model or function):
            raise
        return Objective(replace(task, scored=False), presentation, from_model=from_model)
    if task.classes and task.classes > aligned.shape[1]:
        raise labels_out_of_range(0, task.classes - 1, aligned.shape[1])
    fixed_positions = task.per_position and task.shape != ANY_LENGTH
    multilabel = fixed_positions and task.classes == 2 and scores.numel() == targets.numel()
    return Objective(replace(task, multilabel=multilabel), presentation, from_model=from_model)


def _require_lone_sample_works(model: nn.Module, objective: Objective, sample: Pair) -> None:
    """Try a batch of one sample now, which batch norm would refuse only at the epoch's end."""
    before = [buffer.clone() for buffer in model.buffers()]
    try:
        with torch.no_grad():
            objective.call(model, *sample)
    except Exception as error:
        raise UsageError(
            "A batch would leave a rank with a single sample, on which the model fails with "
            f"{user_code.describe_error(error)}\nChange --batch-size, or use fewer ranks."
        ) from None
    # The trial ran in training mode, so it may have changed running statistics.
    for buffer, value in zip(model.buffers(), before, strict=True):
        if not torch.equal(buffer, value):
            buffer.copy_(value)
