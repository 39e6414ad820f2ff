"""Shows each warning about a pretrained model once for the job, be it the library's or ours."""

import functools
import logging
import warnings

from ddp_launch.launcher import detect_launch

_LIBRARIES = ("transformers", "huggingface_hub")
# These list the weights that were not loaded, which the trainer does in fewer words.
_ABOUT_WEIGHTS = ("LOAD REPORT", "Some weights of")


class _Once(logging.StreamHandler):  # type: ignore[type-arg]
    """Every rank meets the same warnings, so only the first speaks."""

    def __init__(self) -> None:
        super().__init__()
        self.speaks, self._said = detect_launch().rank == 0, set[str]()

    def filter(self, record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if text in self._said or any(words in text for words in _ABOUT_WEIGHTS):
            return False
        self._said.add(text)
        return self.speaks or getattr(record, "from_any_rank", False)

    def format(self, record: logging.LogRecord) -> str:
        source = "" if record.name == __name__ else f"{record.name.partition('.')[0]}: "
        return f"ddp: {record.levelname.lower()}: {source}{record.getMessage()}"


@functools.cache
def take_over() -> None:
    """Call it once the libraries are imported, and have set up their own handlers."""
    handler = _Once()
    for name in (*_LIBRARIES, __name__):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    if not handler.speaks:
        warnings.filterwarnings("ignore", module="|".join(_LIBRARIES))


def warn(message: str, from_any_rank: bool = False) -> None:
    """`from_any_rank` is for what the first rank may not meet."""
    logging.getLogger(__name__).warning(message, extra={"from_any_rank": from_any_rank})
