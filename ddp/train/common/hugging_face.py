"""Imports transformers, and turns its failures to load a model into one message."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ddp.train.common import notices
from ddp_watchdog.model.errors import UsageError


@contextlib.contextmanager
def transformers_for(name: str) -> Iterator[Any]:
    """Yield the transformers module, and report any failure to load `name` as a UsageError."""
    # Each rank would otherwise print the same progress bars.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    try:
        import transformers
    except ImportError:
        raise UsageError(
            "--model hf: needs transformers, from the extra `text`.\n"
            'In the clone of mpi-ddp, run: pip install ".[text]"'
        ) from None
    notices.install_handler()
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
