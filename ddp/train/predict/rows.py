"""The cells of the predictions' file."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ddp.train.common.task import ANY_LENGTH
from ddp.train.output.recipe import Recipe

_MOST_PROBABILITIES = 1000
_NUMBERS = re.compile(r"-?\d+(\.\d+)?(e[+-]?\d+)?")
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")

Columns = dict[str, list[Any]]


def columns_for(recipe: Recipe, scores: torch.Tensor, inputs: Any, tokenizer: Any) -> Columns:
    task = recipe.task
    count = len(scores)
    if not (task.scored and task.classes):
        first, *others = scores.float().reshape(count, -1).t().tolist()
        return {"prediction": first} | {f"prediction_{n}": c for n, c in enumerate(others, start=1)}
    shape = _positions(inputs, scores) if task.shape == ANY_LENGTH else task.shape
    aligned = task.align(scores, torch.empty(count, *shape))
    if task.multilabel:
        chances = aligned.softmax(1)[:, 1].view(count, -1)
        chosen = [_joined(row.nonzero().flatten().tolist()) for row in chances > 0.5]
        return {"prediction": chosen} | _probabilities(chances, ())
    guesses = aligned.argmax(1).view(count, -1).tolist()
    if not task.per_position:
        labels = recipe.reading.labels
        names = [labels[n] if n < len(labels) else n for (n,) in guesses]
        return {"prediction": names} | _probabilities(aligned.softmax(1), labels)
    if isinstance(inputs, dict) and "attention_mask" in inputs:
        lengths = inputs["attention_mask"].sum(1).tolist()
        guesses = [row[:length] for row, length in zip(guesses, lengths, strict=True)]
    if task.next_token:
        return {"prediction": [tokenizer.decode(r[-1]) if tokenizer else r[-1] for r in guesses]}
    return {"prediction": [*map(_joined, guesses)]}


def _positions(inputs: Any, scores: torch.Tensor) -> tuple[int, ...]:
    ids = inputs.get("input_ids") if isinstance(inputs, dict) else None
    return (scores.shape[1] if ids is None else ids.shape[1],)


def _joined(numbers: Iterable[int]) -> str:
    return " ".join(map(str, numbers))


def _probabilities(chances: torch.Tensor, labels: Sequence[str]) -> Columns:
    if chances.shape[1] > _MOST_PROBABILITIES:
        return {"probability": chances.max(1).values.tolist()}
    names = [*labels, *range(len(labels), chances.shape[1])]
    return {f"probability_{n}": c for n, c in zip(names, chances.t().tolist(), strict=True)}


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    """Format a value. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    is_formula = text.lstrip(" ").startswith(_STARTS_A_FORMULA) and not _NUMBERS.fullmatch(text)
    return f"'{text}" if is_formula else text
