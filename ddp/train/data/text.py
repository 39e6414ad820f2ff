"""Text as token ids: a table's cells for a classifier, or a whole file for a language model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddp.train.common import notices
from ddp.train.common.options import Options
from ddp.train.common.reading import SPLITS, Reading
from ddp.train.common.task import ANY_LENGTH, Task
from ddp.train.data.collating import as_tensor
from ddp.train.data.datasets import Description, hold_out, refuse_second_validation_set
from ddp_watchdog.model.errors import UsageError

_BLOCK_TOKENS = 128
_TEXTS_AT_ONCE = 1000
_CHARACTERS_AT_ONCE = 1 << 20


class Tokens:
    """A dataset of token ids of unequal lengths, which lie end to end in one array.

    Without targets, a sample's labels are its own ids.
    """

    def __init__(self, ids: np.ndarray, ends: np.ndarray, targets: np.ndarray | None) -> None:
        self._ids = ids
        self._ends = ends
        self._targets = targets

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> tuple[dict[str, torch.Tensor], torch.Tensor] | Any:
        start = self._ends[index - 1] if index else 0
        ids = as_tensor(self._ids[start : self._ends[index]])
        if self._targets is None:
            return {"input_ids": ids, "labels": ids}
        return {"input_ids": ids}, as_tensor(self._targets[index])


def _block_size(tokenizer: Any) -> int:
    return int(min(tokenizer.model_max_length, _BLOCK_TOKENS))


def _end_to_end(samples: Sequence[np.ndarray], split: str) -> dict[str, np.ndarray]:
    return {f"x_{split}": np.concatenate(samples), f"ends_{split}": np.cumsum([*map(len, samples)])}


def tokenised(tokenizer: Any, texts: list[str], split: str) -> dict[str, np.ndarray]:
    samples = []
    any_cut = False
    limit = int(tokenizer.model_max_length)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts[start : start + _TEXTS_AT_ONCE]
        found = tokenizer(some, truncation=True, max_length=limit)["input_ids"]
        samples += [np.array(ids or [tokenizer.pad_token_id], np.int32) for ids in found]
        full = (text for text, ids in zip(some, found, strict=True) if len(ids) == limit)
        any_cut = any_cut or any(len(tokenizer.encode(t, verbose=False)) > limit for t in full)
    if any_cut:
        notices.warn(
            f"the {SPLITS[split]} set has texts of more than {limit:,} tokens, and the model can "
            f"read only their first {limit:,}.",
            from_any_rank=split == "test",  # in predicting, each may have other rows
        )
    return _end_to_end(samples, split)


def describe_lengths(tokenizer: Any, ends: np.ndarray) -> str:
    lengths = np.diff(ends, prepend=0)
    limit = tokenizer.model_max_length
    cut = int((lengths >= limit).sum())
    average = f"{lengths.mean():.0f} tokens on average"
    return f"{average}; {cut:,} cut at {limit:,}" if cut else average


def _blocks(path: Path, tokenizer: Any) -> list[np.ndarray]:
    pieces = [np.zeros(0, np.int32)]
    try:
        with path.open(encoding="utf-8-sig") as file:
            while lines := file.readlines(_CHARACTERS_AT_ONCE):
                encoded = tokenizer("".join(lines), add_special_tokens=False, verbose=False)
                pieces.append(np.array(encoded["input_ids"], np.int32))
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.\nCheck the path.") from None
    ids = np.concatenate(pieces)
    size = _block_size(tokenizer)
    if len(ids) < 2:
        raise UsageError(f"{path} has {len(ids)} token(s).\nGive a file with text in it.")
    # A last block of one token would have nothing to predict.
    return [ids[low : low + size] for low in range(0, len(ids) - 1, size)]


def read_for_training(
    paths: Mapping[str, Path], options: Options, tokenizer: Any
) -> tuple[dict[str, np.ndarray], Description]:
    blocks = {split: _blocks(path, tokenizer) for split, path in paths.items()}
    if "val" in blocks:
        refuse_second_validation_set(options.val_fraction)
    else:
        whole = blocks["train"]
        held = hold_out(np.zeros(len(whole)), options.val_fraction, options.seed)
        blocks |= {split: [whole[row] for row in rows] for split, rows in held.items()}
    arrays: dict[str, np.ndarray] = {}
    for split, samples in blocks.items():
        arrays |= _end_to_end(samples, split)
    note = f"{len(arrays['x_train']):,} tokens, in blocks of {_block_size(tokenizer)}"
    task = Task(len(tokenizer), ANY_LENGTH, next_token=True)
    return arrays, Description(
        Reading("text", padding_id=tokenizer.pad_token_id), task, {"text": note}
    )


def read_to_predict(path: Path, tokenizer: Any) -> dict[str, np.ndarray]:
    return _end_to_end(_blocks(path, tokenizer), "test")
