"""Hugging Face's models and tokenizers, for --model hf:NAME_OR_FOLDER."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from ddp.train.common import notices
from ddp.train.common.reading import Reading
from ddp.train.output.run_folder import BEST_FOLDER, BEST_NAME, WEIGHTS_NAME
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted, first_few

_USUAL_TOKENS = 512  # for a tokenizer that names no limit
_NO_LIMIT = 10**9


@contextlib.contextmanager
def _library(name: str) -> Iterator[Any]:
    # Each rank would otherwise print the same bars.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    try:
        import transformers
    except ImportError:
        raise UsageError(
            "--model hf: needs transformers, from the extra `text`.\n"
            'In the clone of mpi-ddp, run: pip install ".[text]"'
        ) from None
    notices.take_over()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except UsageError:
        raise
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


def load_tokenizer(name: str, as_format_1: bool = False) -> Any:
    """With a pad token that the model knows, and a limit that it can read."""
    with _library(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
        config = transformers.AutoConfig.from_pretrained(name, local_files_only=True)
    config, special = config.get_text_config(), tokenizer.all_special_ids
    pads = [tokenizer.pad_token_id, getattr(config, "pad_token_id", None), tokenizer.eos_token_id]
    known = range(getattr(config, "vocab_size", len(tokenizer)))
    if not (pads := [pad for pad in (*pads, *special) if pad in special and pad in known]):
        raise UsageError(
            f"--model: the tokenizer of {name} has no special token that could pad a batch.\n"
            "Set its pad_token to one that the model knows, and save it again."
        )
    if tokenizer.pad_token_id != pads[0]:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pads[0])
    if tokenizer.model_max_length > (_USUAL_TOKENS if as_format_1 else _NO_LIMIT):
        tokenizer.model_max_length = _USUAL_TOKENS
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    return tokenizer


def load_model(name: str, reading: Reading) -> tuple[nn.Module, dict[str, str]]:
    """A language model, or one with a head for the target column; and notes for the header."""
    notes = {}
    with _library(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, local_files_only=True)
        config.pad_token_id = config.get_text_config().pad_token_id = reading.padding_id
        if reading.kind == "text":
            kind = transformers.AutoModelForCausalLM
            if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                raise UsageError(
                    f"--model: hf:{name} has no causal form, so it cannot learn to continue a "
                    "text.\nGive a causal language model, such as hf:distilbert/distilgpt2."
                )
            is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            if is_encoder and not getattr(config, "is_decoder", True):
                config.is_decoder = True
                notes["attention"] = "made causal, though this model was built to look both ways"
        else:
            kind = transformers.AutoModelForSequenceClassification
            labels = reading.labels or (reading.target,)
            config.id2label = dict(enumerate(labels))
            config.label2id = {label: number for number, label in enumerate(labels)}
        model, report = kind.from_pretrained(
            name,
            config=config,
            local_files_only=True,
            dtype="float32",
            ignore_mismatched_sizes=True,  # it may have a head for other classes
            output_loading_info=True,
        )
    if head := _check_weights(name, model, report):
        notes["new head"] = f"{first_few(head, 4)}, with random weights at first"
    return model.train(), notes


def _check_weights(name: str, model: Any, report: dict[str, Any]) -> list[str]:
    """Says what is amiss with the body's weights, and returns the new layers of the head."""
    prefix = f"{model.base_model_prefix}."
    layers = {layer for layer, _ in model.base_model.named_children()} - {"pooler"}

    def in_body(keys: Iterable[str]) -> list[str]:
        return sorted(key for key in keys if key.removeprefix(prefix).partition(".")[0] in layers)

    resized = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    if unfit := in_body(resized):
        raise UsageError(
            f"--model: {name} has weights of other shapes than its config.json gives: "
            f"{first_few(unfit, 4)}.\nSave the model again, with save_pretrained."
        )
    if missing := in_body(report["missing_keys"]):
        notices.warn(
            f"{name} is missing {counted(len(missing), 'weight')} of the model's body, which "
            f"will be random at first: {first_few(missing, 6)}."
        )
    if unused := in_body(report["unexpected_keys"]):
        notices.warn(
            f"{name} has {counted(len(unused), 'weight')} that the model's body has no place "
            f"for: {first_few(unused, 6)}."
        )
    new = {*report["missing_keys"], *resized} - {*missing}
    return sorted({key.removeprefix(prefix).partition(".")[0] for key in new})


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
