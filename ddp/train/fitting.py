"""Makes the model, and proves on a few samples that it fits the data."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ddp.sync.batch_norm import spans_ranks
from ddp.sync.replicas import require_supported
from ddp.train import pretrained, user_code
from ddp.train.data import inputs
from ddp.train.data.collating import Pair
from ddp.train.data.inputs import Presentation, tensors_of
from ddp.train.data.survey import Survey
from ddp.train.models import Blueprint, BuiltIn
from ddp.train.modes import evaluating
from ddp.train.objective import LossFunction, Objective, loss_in, scores_in
from ddp.train.options import Options
from ddp.train.reading import Reading
from ddp.train.task import ANY_LENGTH, IGNORED, Task, labels_out_of_range
from ddp_watchdog.model.errors import UsageError

_MOST_CLASSES = 100_000
_FEW = 5  # which no one's channels number: a convolution may read a batch as one image


def make_model(
    options: Options, survey: Survey, reading: Reading, has_lone_sample: bool
) -> tuple[nn.Module, Objective]:
    function = user_code.load_loss(options.loss) if options.loss else None
    if options.built_in:
        model, objective = _built_in_model(options.model, survey, reading)
    elif options.pretrained:
        model = pretrained.load_model(options.pretrained, reading)
        present = Presentation("saved", "float32", "by name", ("input_ids", "attention_mask"))
        objective = Objective(survey.task, present)
    else:
        model = _own_model(options.model)
        objective = _find_objective(model, survey, function, options.task is None)
        _require_storable(model)
        if has_lone_sample and not spans_ranks(model):
            _require_lone_sample_works(model, objective, survey.examples.batch(1))
    return model, replace(objective, function=function)


def _built_in_model(name: str, survey: Survey, reading: Reading) -> tuple[nn.Module, Objective]:
    task, (fields, targets) = survey.task, survey.examples.batch()
    if isinstance(fields, dict) and len(fields) > 1:
        raise UsageError(
            f"--model {name} takes one tensor, but a sample has {', '.join(fields)}.\n"
            "Leave out the others with --ignore, or give your own model: --model FILE.py:FUNCTION."
        )
    saved = tensors_of(fields)[0]
    present = inputs.for_built_in_model(saved.shape[1:])
    if survey.tokens:
        present = Presentation("saved", "int64")
    examples = present(saved)
    shape = tuple(examples.shape[1:])
    if name in ("cnn", "resnet") and len(shape) != 3:
        raise UsageError(
            f"--model {name} takes images, but a sample has shape {list(saved.shape[1:])}.\n"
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
    if max(task.classes, survey.tokens or 0) > _MOST_CLASSES * (10 if survey.tokens else 1):
        raise UsageError(
            f"--data: the labels or ids go up to {max(task.classes, survey.tokens or 0) - 1:,}.\n"
            "Number them from 0 without gaps; or if they are measurements, pass --task regression."
        )
    outputs = math.prod(task.shape) if task.multilabel or not task.classes else task.classes
    model = BuiltIn(Blueprint(name, shape, outputs, survey.tokens))
    # A table's numbers are standardised already, and its rare categories should stay small.
    model.calibrate(None if reading.columns else examples, None if task.classes else targets)
    return model, Objective(task, present)


def _own_model(text: str) -> nn.Module:
    model = user_code.make_module(text)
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


def _find_objective(
    model: nn.Module, survey: Survey, function: LossFunction | None, may_shift: bool
) -> Objective:
    examples, refusals, failures = survey.examples, [], {}
    batch, key = examples.batch(_FEW), examples.collate.target_key(examples.samples[0])
    with evaluating(model):
        for present in inputs.candidates(model, batch[0], key):
            try:
                outputs = present.call(model, *batch)
                # Hugging Face's models shift their labels, and a pair's may be shifted already.
                wants_targets = loss_in(outputs) is not None and (
                    key or not hasattr(outputs, "logits")
                )
                if present.targets_as and not wants_targets:
                    continue
                objective = _objective_for(survey.task, present, outputs, batch[1], function)
            except UsageError as error:
                refusals.append(error)
            except Exception as error:
                failures[present] = error
            else:
                if may_shift and _would_copy_its_input(model, objective, batch):
                    return Objective(replace(objective.task, next_token=True), present)
                return objective
    if refusals:
        raise refusals[0]
    first = failures[min(failures, key=lambda way: bool(way.targets_as))]
    shapes = " and ".join(str(list(tensor.shape[1:])) for tensor in tensors_of(batch[0]))
    raise UsageError(
        f"--model does not fit the data, whose samples have shape {shapes}. "
        f"It failed with {user_code.describe_error(first)}\nMake its first layers take that shape."
    )


def _objective_for(
    task: Task, present: Presentation, outputs: Any, saved: torch.Tensor, function: object
) -> Objective:
    """A model that has not seen the targets cannot have scored them, whatever it returns."""
    from_model = loss_in(outputs) is not None and (bool(present.targets_as) or not task.scored)
    if not (task.scored or from_model or function):
        raise UsageError(
            "--data: the samples have no target of one shape, and the model returns no loss.\n"
            "Name the target's key with --target, give --loss, or return the model's loss."
        )
    try:
        scores = scores_in(outputs)
        aligned = task.align(scores, task.targets(saved)) if task.scored else scores
    except UsageError:
        if not (from_model or function):
            raise
        return Objective(replace(task, scored=False), present, from_model=from_model)
    if task.classes and task.classes > aligned.shape[1]:
        raise labels_out_of_range(0, task.classes - 1, aligned.shape[1])
    fixed = task.per_position and task.shape != ANY_LENGTH
    multilabel = fixed and task.classes == 2 and scores.numel() == saved.numel()
    return Objective(replace(task, multilabel=multilabel), present, from_model=from_model)


def _would_copy_its_input(model: nn.Module, objective: Objective, batch: Pair) -> bool:
    """Whether the labels are the input's own tokens, and no position looks at a later one."""
    (fields, labels), task = batch, objective.task
    if not (task.per_position and task.scored) or task.multilabel or labels.ndim != 2:
        return False
    counted = labels != IGNORED
    same = (
        tensor
        for tensor in tensors_of(fields)
        if tensor.shape == labels.shape and not tensor.is_floating_point()
        if torch.equal(tensor[counted].long(), labels[counted].long())
    )
    if (ids := next(same, None)) is None or (middle := int(counted.sum(1).max()) // 2) < 1:
        return False
    other = ids.clone()
    other[:, middle:] = torch.where(ids[:, middle:] == ids.max(), ids.min(), ids.max())
    changed = tree_map_only(torch.Tensor, lambda t: other if t is ids else t, fields)
    before, after = (
        task.align(scores_in(objective.call(model, each, labels)), labels).view(*labels.shape, -1)
        for each in (fields, changed)
    )
    return torch.allclose(before[:, :middle], after[:, :middle], rtol=1e-4, atol=1e-5)


def loss_is_a_mean(model: nn.Module, objective: Objective, survey: Survey) -> bool:
    """Only then do the ranks' shares of a batch add up to what one process would compute."""
    sums = []
    with evaluating(model), user_code.blamed_on("--loss" if objective.function else "--model"):
        for count, start in ((3 * _FEW, 0), (_FEW, 0), (2 * _FEW, _FEW)):
            fields, saved = survey.examples.batch(count, start)
            sums.append(float(objective.loss_sum(objective.call(model, fields, saved), saved)))
    whole, *parts = sums
    return not math.isfinite(whole) or math.isclose(whole, sum(parts), rel_tol=1e-4, abs_tol=1e-6)


def _require_lone_sample_works(model: nn.Module, objective: Objective, sample: Pair) -> None:
    """Batch norm cannot train on one sample. Better to learn that now than at the epoch's end."""
    before = [buffer.clone() for buffer in model.buffers()]
    try:
        with torch.no_grad():
            objective.call(model, *sample)
    except Exception as error:
        raise UsageError(
            "A batch would leave a rank with a single sample, on which the model fails with "
            f"{user_code.describe_error(error)}\nChange --batch-size, or use fewer ranks."
        ) from None
    for buffer, value in zip(model.buffers(), before, strict=True):
        if not torch.equal(buffer, value):
            buffer.copy_(value)
