"""Makes the generators that a dataset owns give the same numbers after a resume."""

import functools
from typing import Any

from ddp.data import generators
from ddp.data.batches import OwnRandomness, Reseed, is_stream


class DatasetGenerators:
    """Those of one loader's dataset and of its function that collates."""

    def __init__(self, dataset: Any, collate: Any, rank: int) -> None:
        self._dataset, self._rank = dataset, rank
        self.owners = {"dataset": dataset, "collate_fn": collate}
        self._found: generators.Generators | None = None
        self._at_epoch_start: dict[str, str] = {}  # of a stream, which a resume reads again
        self._loaded: dict[str, Any] | None = None  # until the interrupted epoch goes on

    def _find(self) -> generators.Generators:
        if self._found is None:
            self._found = generators.find_generators(self.owners)
        return self._found

    def state(self, within_epoch: bool) -> dict[str, Any] | None:
        if self._loaded:
            return self._loaded
        states = generators.states_of(self._find()) | (self._at_epoch_start if within_epoch else {})
        return {"rank": self._rank, "states": states} if states else None

    def load(self, state: dict[str, Any] | None, within_epoch: bool) -> None:
        self._loaded = state if within_epoch else None
        if state:
            self._restore(state)

    def _restore(self, state: dict[str, Any]) -> None:
        self._found, states, indexed = None, state["states"], not is_stream(self._dataset)
        if indexed and not states.keys() <= self._find().keys():
            with OwnRandomness(0).in_force():
                self._dataset[0]  # it may make its generator when it is first read
            self._found = None
        generators.restore_states(self._find(), states)
        if indexed and state["rank"] != self._rank:  # or two ranks would draw the same numbers
            generators.reseed(self._find(), states, self._rank)

    def begin_epoch(self) -> None:
        """The program may have made new generators for it, or seeded them, even after a resume."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            self._restore(loaded)
        self._found = None
        if is_stream(self._dataset):
            states = generators.states_of(self._find()).items()
            self._at_epoch_start = {p: state for p, state in states if p.startswith("/dataset")}

    def reseeder(self) -> Reseed:
        """For workers. Each has a copy of the generators, and would repeat the others' numbers."""
        return functools.partial(
            generators.reseed, self._find(), generators.states_of(self._find())
        )
