"""Our errors, which are also of the classes that Horovod raises in their places."""

from ddp_watchdog.model.errors import UsageError


class Unsupported(UsageError, AttributeError):
    """Also an AttributeError, so that `hasattr` can ask."""

    def __init__(self, feature: str, instead: str) -> None:
        super().__init__(f"ddp.horovod does not support {feature}.\n{instead}")


class BadValue(UsageError, ValueError):
    """Horovod raises ValueError."""


class OutOfOrder(UsageError, AssertionError):
    """Horovod raises AssertionError."""
