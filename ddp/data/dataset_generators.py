"""Makes a dataset with random generators of its own draw the same numbers after a resume."""

import functools
from typing import Any

from ddp.data import generators
from ddp.data.batches import OwnRandomness, Reseed, is_stream


class DatasetGenerators:
    """The random generators that one loader's dataset and collate function own."""

    def __init__(self, dataset: Any, collate: Any, rank: int) -> None:
        self._dataset = dataset
        self._rank = rank
        self._streamed = is_stream(dataset)
        self.owners = {"dataset": dataset, "collate_fn": collate}
        self._found: generators.Generators | None = None
        self._loaded: dict[str, Any] | None = None  # until the interrupted epoch goes on
        # A resume reads a stream's epoch again, so it needs the states with which that began.
        self._states_at_start: dict[str, str] = {}
        # A stream may also count its passes, to seed a new generator for each.
        self._counters_at_start: dict[str, int] = {}
        self._counts_passes = False

    def _find(self) -> generators.Generators:
        if self._found is None:
            self._found = generators.find_generators(self.owners)
        return self._found

    def _counters(self) -> dict[str, int]:
        """Return a stream's integer attributes, any of which may count its passes."""
        attributes = getattr(self._dataset, "__dict__", {}) if self._streamed else {}
        return {name: value for name, value in attributes.items() if type(value) is int}

    def state(self, within_epoch: bool) -> dict[str, Any] | None:
        """Return the state to save, or None if there is none."""
        if self._loaded:
            return self._loaded
        states = generators.states_of(self._find())
        if within_epoch:
            states |= self._states_at_start
        state = {"rank": self._rank, "states": states, "counts passes": self._counts_passes}
        return state if states or self._counts_passes else None

    def load(self, state: dict[str, Any] | None, within_epoch: bool, missed_passes: int) -> None:
        self._loaded = state if within_epoch else None
        if state:
            self._counts_passes = state["counts passes"]
            if self._counts_passes:
                for _ in range(missed_passes):
                    self._pass_until_counted()
            self._restore(state)

    def _pass_until_counted(self) -> None:
        """Begin a pass over the stream, and read only until the stream has counted it."""
        before = self._counters()
        with OwnRandomness(0).in_force():
            for _ in self._dataset:
                if self._counters() != before:
                    break

    def _restore(self, state: dict[str, Any]) -> None:
        self._found = None
        states = state["states"]
        if not self._streamed and not states.keys() <= self._find().keys():
            with OwnRandomness(0).in_force():
                self._dataset[0]  # it may make its generator when it is first read
            self._found = None
        generators.restore_states(self._find(), states)
        if not self._streamed and state["rank"] != self._rank:  # or two ranks would draw alike
            generators.reseed(self._find(), states, self._rank)

    def begin_epoch(self) -> None:
        """Find the generators again, and restore their states if this epoch is being resumed.

        Since the last epoch or the resume, the program may have replaced or seeded them.
        """
        loaded = self._loaded
        self._loaded = None
        if loaded:
            self._restore(loaded)
        self._found = None
        self._counters_at_start = self._counters()
        if self._streamed:
            states = generators.states_of(self._find()).items()
            self._states_at_start = {p: state for p, state in states if p.startswith("/dataset")}

    def end_epoch(self) -> None:
        self._counts_passes |= self._counters() != self._counters_at_start

    def reseeder(self) -> Reseed:
        """Return a function that seeds a worker's copies of the generators.

        Each worker would otherwise repeat the others' numbers.
        """
        found = self._find()
        return functools.partial(generators.reseed, found, generators.states_of(found))
