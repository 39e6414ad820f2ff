"""Hugging Face's models and tokenizers, for --model hf:NAME_OR_FOLDER."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ddp.train.output.run_folder import BEST_FOLDER, BEST_NAME, WEIGHTS_NAME
from ddp.train.reading import Reading
from ddp_watchdog.model.errors import UsageError


@contextlib.contextmanager
def _library(name: str) -> Iterator[Any]:
    # Each rank would otherwise print the same bars and notices.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    try:
        import transformers
    except ImportError:
        raise UsageError(
            "--model hf: needs transformers, from the extra `text`.\n"
            'In the clone of mpi-ddp, run: pip install ".[text]"'
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise UsageError(
            f"--model: cannot load {name}: {str(error).strip().splitlines()[0].rstrip('.')}.\n"
            "Give a model of the Hub that suits the task, or a folder from save_pretrained. "
            "If these hosts have no network, download it first."
        ) from None


def download(name: str) -> None:
    """Into this host's cache, from where its ranks then load it."""
    with _library(name) as transformers:
        if not os.path.isdir(name):
            transformers.AutoTokenizer.from_pretrained(name)
            transformers.AutoModel.from_pretrained(name)


def load_tokenizer(name: str) -> Any:
    with _library(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_model(name: str, reading: Reading) -> nn.Module:
    """A language model, or one with a head for the target column."""
    common = {"local_files_only": True, "dtype": "float32", "pad_token_id": reading.padding_id}
    with _library(name) as transformers:
        if reading.kind == "text":
            model: nn.Module = transformers.AutoModelForCausalLM.from_pretrained(name, **common)
        else:
            labels = reading.labels or (reading.target,)
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                name,
                id2label=dict(enumerate(labels)),
                label2id={label: number for number, label in enumerate(labels)},
                ignore_mismatched_sizes=True,  # it may have a head for other classes
                **common,
            )
    model.train()
    return model


def build_model(folder: str, reading: Reading) -> nn.Module:
    """From a run folder's configuration, with no weights yet."""
    with _library(folder) as transformers:
        kind = "CausalLM" if reading.kind == "text" else "SequenceClassification"
        config = transformers.AutoConfig.from_pretrained(folder)
        model: nn.Module = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    return model


def save_beside_weights(name: str, model: Any, run_dir: Path, has_best: bool) -> None:
    """So that `from_pretrained` opens the run folder, and `best` in it."""
    model.config.architectures = [type(model).__name__]
    tokenizer = load_tokenizer(name)
    for folder in [run_dir, *[run_dir / BEST_FOLDER] * has_best]:
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    if has_best and not (link := run_dir / BEST_FOLDER / WEIGHTS_NAME).is_symlink():
        link.symlink_to(Path("..", BEST_NAME))
