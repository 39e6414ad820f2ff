"""Loads Hugging Face's models, for --model hf:NAME_OR_FOLDER."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ddp.train.common import notices
from ddp.train.common.hugging_face import transformers_for
from ddp.train.common.reading import Reading
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted, first_few


def load_model(name: str, reading: Reading) -> tuple[nn.Module, dict[str, str]]:
    """Load a language model, or a model with a head for the target column.

    It also returns notes for the run's header.
    """
    notes = {}
    with transformers_for(name) as transformers:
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
    """Report any weights of the model's body that did not load, and name the head's new layers."""
    prefix = f"{model.base_model_prefix}."
    layers = {layer for layer, _ in model.base_model.named_children()} - {"pooler"}

    def layer_of(key: str) -> str:
        return key.removeprefix(prefix).partition(".")[0]

    def in_body(keys: Iterable[str]) -> list[str]:
        return sorted(key for key in keys if layer_of(key) in layers)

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
    return sorted({layer_of(key) for key in new})


def build_model(folder: str, reading: Reading) -> nn.Module:
    """Build a model from the configuration in a run folder. The caller loads its weights."""
    with transformers_for(folder) as transformers:
        kind = "CausalLM" if reading.kind == "text" else "SequenceClassification"
        config = transformers.AutoConfig.from_pretrained(folder)
        model: nn.Module = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    return model
