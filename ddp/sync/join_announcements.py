"""Inside `join`, ranks that still have data announce each collective to those that have none."""

from typing import Any

import torch

from ddp.comm.core.argument_check import BATCH_NORM_LABEL
from ddp.session import current_session
from ddp_watchdog.model.errors import MismatchError
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import describe_disagreement

# The kinds of announcement, each with what its detail is.
GRADIENTS = "gradients"  # the name of the model's group
SHARDED_STEP = "sharded step"  # the number of the optimizer
STATISTICS = BATCH_NORM_LABEL  # how many values are summed


class JoinState:
    """Which ranks still have data inside `join`, and what the others must copy at its end."""

    current: "JoinState | None" = None

    def __init__(self, divide_by_all: bool) -> None:
        self.divide_by_all = divide_by_all
        self.world = current_session().world
        self.working = list(range(self.world.size))  # those with data, at the latest announcement
        self.models: set[str] = set()  # those that took part, by the names of their groups
        self.followers: list[Any] = []  # further objects whose state is copied at the end
        self.stepped: dict[torch.optim.Optimizer, None] = {}  # an ordered set

    @property
    def is_full(self) -> bool:
        """Whether every rank still has data."""
        return len(self.working) == self.world.size

    def listen(self, announcement: tuple[str, Any] | None = None) -> tuple[str, Any] | None:
        """Return what the working ranks do next, or None if there are none left. Collective.

        A working rank gives its own `announcement`, and a rank with no data gives none.
        """
        everyones = enumerate(self.world.exchange(announcement, "join"))
        views = {rank: tuple(view) for rank, view in everyones if view}
        if culprits := odd_ones_out(views):
            texts = {rank: f"{kind} ({detail})" for rank, (kind, detail) in views.items()}
            raise MismatchError(
                f"inside join, {describe_disagreement(texts, 'came to')}.\n"
                "Make every rank that still has data run the same passes, in the same order.",
                culprits,
            )
        self.working = list(views) or self.working
        self.models.update(detail for kind, detail in views.values() if kind == GRADIENTS)
        return next(iter(views.values()), None)


def announce(kind: str, detail: Any) -> JoinState | None:
    """Inside `join`, announce a collective. Returns the state if some ranks have no more data."""
    if join_state := JoinState.current:
        join_state.listen((kind, detail))
    return join_state if join_state and not join_state.is_full else None
