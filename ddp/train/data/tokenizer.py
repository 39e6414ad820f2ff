"""Downloads a Hugging Face model, and loads its tokenizer."""

import os
from typing import Any

from ddp.train.common.hugging_face import transformers_for
from ddp_watchdog.model.errors import UsageError

_USUAL_TOKENS = 512  # for a tokenizer that names no limit
_NO_LIMIT = 10**9


def download(name: str) -> None:
    """Into this host's cache, from where its ranks then load it."""
    with transformers_for(name) as transformers:
        if not os.path.isdir(name):
            transformers.AutoTokenizer.from_pretrained(name)
            transformers.AutoModel.from_pretrained(name)


def load_tokenizer(name: str, as_format_1: bool = False) -> Any:
    """With a pad token that the model knows, and a limit that it can read."""
    with transformers_for(name) as transformers:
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
