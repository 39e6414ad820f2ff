"""Writes all ranks' calls as one trace, in the Trace Event format that Perfetto opens."""

import json
import time
from collections import deque
from pathlib import Path

from ddp.comm.core.agreement import together
from ddp.comm.core.timeline import timeline
from ddp.session import Session
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.system.files import write_text

FORMAT = 1
TRACE_NAME = "trace.json"
_MOST_SPANS = 500_000  # for the whole job; each rank keeps its latest


class Trace:
    """Records spans from its creation until `write`."""

    def __init__(self, session: Session) -> None:
        """Collective. Start to record."""
        self._session = session
        world = session.world
        self.path = session.run_dir / TRACE_NAME
        # Hosts' clocks are unrelated, so each host counts from the end of one barrier.
        world.barrier("trace")
        origins = world.exchange(time.monotonic(), "trace")
        self._origin = min(origins[rank] for rank in session.local_ranks)
        timeline.spans = deque(maxlen=max(_MOST_SPANS // world.size, 100))

    def write(self) -> Path:
        """Collective. Stop recording, and have rank 0 write all ranks' spans."""
        session = self._session
        events = self._events()
        without_brackets = json.dumps(events)[1:-1]
        parts = session.world.gather_objects(without_brackets, "trace")
        with together(session.world, "trace"):
            if parts:
                text = f'{{"format": {FORMAT}, "traceEvents": [{",".join(parts)}]}}\n'
                try:
                    write_text(self.path, text, shared=True)
                except OSError as error:
                    raise UsageError(
                        f"Cannot write {self.path}: {error.strerror}.\nFree some space there."
                    ) from None
        return self.path

    def _events(self) -> list[dict[str, object]]:
        spans = timeline.spans or ()
        timeline.spans = None
        rank = self._session.rank
        host = self._session.watchdog.identity.host
        # Perfetto takes process 0 for the kernel's, and wants threads' numbers to be unique.
        names = dict.fromkeys(span.thread for span in spans)
        pid = 100 * (rank + 1)
        tids = {name: pid + number for number, name in enumerate(names)}
        labels = [("process_name", pid, f"rank {rank} ({host})")]
        labels += [("thread_name", tid, name) for name, tid in tids.items()]
        events: list[dict[str, object]] = [
            {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}
            for kind, tid, name in labels
        ]
        for span in sorted(spans, key=lambda span: (span.started, -span.ended)):
            start, end = (round(1e6 * (t - self._origin)) for t in (span.started, span.ended))
            where = {"pid": pid, "tid": tids[span.thread], "ts": start, "dur": end - start}
            events.append({"ph": "X", "name": span.name, **where, "args": span.details})
        return events
