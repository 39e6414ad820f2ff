"""Downloads a Hugging Face model, and loads its tokenizer."""

import os
from typing import Any

from ddp.train.common.hugging_face import transformers_for
from ddp_watchdog.model.errors import UsageError

_USUAL_TOKENS = 512  # for a tokenizer that names no limit
_NO_LIMIT = 10**9


def download(name: str) -> None:
    """Download the model into this host's cache, from which its ranks then load it."""
    with transformers_for(name) as transformers:
        if not os.path.isdir(name):
            transformers.AutoTokenizer.from_pretrained(name)
            transformers.AutoModel.from_pretrained(name)


def load_tokenizer(name: str, as_format_1: bool = False) -> Any:
    """Load the tokenizer, and give it a pad token and a length limit that suit the model."""
    with transformers_for(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
        config = transformers.AutoConfig.from_pretrained(name, local_files_only=True)
    config = config.get_text_config()
    pad_id = _choose_pad_id(name, tokenizer, config)
    if tokenizer.pad_token_id != pad_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    if tokenizer.model_max_length > (_USUAL_TOKENS if as_format_1 else _NO_LIMIT):
        tokenizer.model_max_length = _USUAL_TOKENS
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions > 0:
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
    return tokenizer


def _choose_pad_id(name: str, tokenizer: Any, config: Any) -> int:
    """Choose a special token that the model has an embedding for, preferably a pad token."""
    special = tokenizer.all_special_ids
    known = range(getattr(config, "vocab_size", len(tokenizer)))
    usual = [tokenizer.pad_token_id, getattr(config, "pad_token_id", None), tokenizer.eos_token_id]
    for token_id in (*usual, *special):
        if token_id is not None and token_id in special and token_id in known:
            return int(token_id)
    raise UsageError(
        f"--model: the tokenizer of {name} has no special token that could pad a batch.\n"
        "Set its pad_token to one that the model knows, and save it again."
    )
