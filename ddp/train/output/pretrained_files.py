"""Writes the files that let Hugging Face's `from_pretrained` open a run folder."""

from pathlib import Path
from typing import Any

from ddp.train.data.tokenizer import load_tokenizer
from ddp.train.output.run_folder import BEST_FOLDER, BEST_NAME, WEIGHTS_NAME


def save_beside_weights(name: str, model: Any, run_dir: Path, has_best: bool) -> None:
    """So that `from_pretrained` opens the run folder, and `best` in it."""
    model.config.architectures = [type(model).__name__]
    tokenizer = load_tokenizer(name)
    for folder in [run_dir, *[run_dir / BEST_FOLDER] * has_best]:
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    if has_best and not (link := run_dir / BEST_FOLDER / WEIGHTS_NAME).is_symlink():
        link.symlink_to(Path("..", BEST_NAME))
