"""The helper of `ddp run`. It also keeps the ranks' state in memory, and releases standby ranks."""

import os
import threading
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ddp_launch.helper import files, ranks
from ddp_launch.helper.slots import Owner, copy_in
from ddp_watchdog.supervise.channel import Handlers
from ddp_watchdog.supervise.helper import Helper
from ddp_watchdog.system.fence import FENCE, marker_prefix


class RecoveryHelper(Helper):
    """Adds to the watchdog's helper what a restart needs."""

    def __init__(self) -> None:
        super().__init__()
        self._slots: dict[tuple[str, int], tuple[Owner, list[int]]] = {}  # by folder and rank
        self._decided: defaultdict[str, threading.Event] = defaultdict(threading.Event)
        self._released: set[str] = set()
        self._lock = threading.Lock()

    def handlers(self) -> Handlers:
        own = {"copies": self.copies, "forget": self.forget, "decide": self.decide}
        return {**super().handlers(), **files.HANDLERS, **ranks.HANDLERS, **own}

    def hello(self, name: str, run_dir: str, marker: str) -> dict[str, Any]:
        os.environ[FENCE] = marker_prefix(Path(run_dir), name)
        return super().hello(name, run_dir, marker) | {"files": files.listing(run_dir)}

    def copies(self) -> list[dict[str, Any]]:
        """List the whole copies that this host's ranks have left, of their state or another's."""
        with self._lock:
            found = [
                copy_in(slot, owner) for owner, slots in self._slots.values() for slot in slots
            ]
        return [asdict(copy) for copy in found if copy]

    def forget(self) -> None:
        for owner, _ in list(self._slots.values()):
            self._keep(owner, [])

    def decide(self, attempt: str, release: bool) -> None:
        """Tell the standby ranks of that attempt to run, or to leave."""
        with self._lock:
            if release:
                self._released.add(attempt)
            self._decided[attempt].set()

    def answer_rank(self, descriptors: list[int], name: str, *arguments: Any) -> Any:
        if name == "relay":
            return super().answer_rank(descriptors, name, *arguments)
        if name == "keep":
            folder, rank, size, companions = arguments
            return self._keep(Owner(folder, rank, size, tuple(companions)), descriptors)
        attempt = arguments[0]  # of a standby rank, which asks whether it may run
        with self._lock:
            decided = self._decided[attempt]
        decided.wait()
        return attempt in self._released

    def _keep(self, owner: Owner, slots: list[int]) -> None:
        with self._lock:
            _, earlier = self._slots.get((owner.folder, owner.rank), (None, []))
            for slot in earlier:
                os.close(slot)
            self._slots[owner.folder, owner.rank] = owner, slots


if __name__ == "__main__":
    RecoveryHelper().serve()
