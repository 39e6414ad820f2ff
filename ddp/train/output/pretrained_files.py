"""Writes the files that let Hugging Face's `from_pretrained` open a run folder."""

from pathlib import Path
from typing import Any

from ddp.train.data.tokenizer import load_tokenizer
from ddp.train.output.run_folder import BEST_FOLDER, BEST_NAME, WEIGHTS_NAME


def save_beside_weights(name: str, model: Any, run_dir: Path, has_best: bool) -> None:
    """Save the configuration and the tokenizer in the run folder, and in its folder `best`."""
    model.config.architectures = [type(model).__name__]
    tokenizer = load_tokenizer(name)
    best = run_dir / BEST_FOLDER
    for folder in [run_dir, best] if has_best else [run_dir]:
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    link = best / WEIGHTS_NAME
    if has_best and not link.is_symlink():
        link.symlink_to(Path("..", BEST_NAME))
