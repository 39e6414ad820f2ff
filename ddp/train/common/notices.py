"""Prints each warning about a pretrained model once for the job, whether Hugging Face's or ours."""

import functools
import logging
import warnings

from ddp_watchdog.launch.launcher import detect_launch

_LIBRARIES = ("transformers", "huggingface_hub")
# These list the weights that were not loaded, which the trainer does in fewer words.
_ABOUT_WEIGHTS = ("LOAD REPORT", "Some weights of")


class _OncePerJob(logging.StreamHandler):  # type: ignore[type-arg]
    """Prints each warning once. All ranks get the same ones, so only rank 0 prints them."""

    def __init__(self) -> None:
        super().__init__()
        self.is_rank_0 = detect_launch().rank == 0
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if text in self._seen or any(words in text for words in _ABOUT_WEIGHTS):
            return False
        self._seen.add(text)
        return self.is_rank_0 or getattr(record, "from_any_rank", False)

    def format(self, record: logging.LogRecord) -> str:
        source = "" if record.name == __name__ else f"{record.name.partition('.')[0]}: "
        return f"ddp: {record.levelname.lower()}: {source}{record.getMessage()}"


@functools.cache
def install_handler() -> None:
    """Replace the libraries' log handlers. Call it after their import, which installs those."""
    handler = _OncePerJob()
    for name in (*_LIBRARIES, __name__):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
    if not handler.is_rank_0:
        warnings.filterwarnings("ignore", module="|".join(_LIBRARIES))


def warn(message: str, from_any_rank: bool = False) -> None:
    """Print a warning on rank 0, or with `from_any_rank` on whichever rank calls this."""
    logging.getLogger(__name__).warning(message, extra={"from_any_rank": from_any_rank})
