"""Our usage errors, each of which is also of the class that Horovod raises in its place."""

from ddp_watchdog.model.errors import UsageError


class Unsupported(UsageError, AttributeError):
    """A feature of Horovod that is missing here. As an AttributeError it lets `hasattr` work."""

    def __init__(self, feature: str, instead: str) -> None:
        super().__init__(f"ddp.horovod does not support {feature}.\n{instead}")


class BadValue(UsageError, ValueError):
    """A bad argument, for which Horovod raises ValueError."""


class OutOfOrder(UsageError, AssertionError):
    """A call at the wrong point of a step, for which Horovod raises AssertionError."""
