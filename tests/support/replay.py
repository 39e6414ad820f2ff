"""What a real job's monitor saw, stored so that today's monitor can be shown it again.

`make record-evidence` writes the recordings. Paths in them are placeholders, since the diagnosis
tells the user's frames from ours and from Python's by where their files lie.
"""

import lzma
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddp_watchdog.diagnosis.silence import Work
from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.host_evidence import Sample
from ddp_watchdog.monitor.loop import Monitor
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.system.records import decode, encode
from simulation import MemoryMailbox, NoReadings

RECORDINGS = Path(__file__).parents[1] / "samples" / "evidence"
# Each comes before those that it may lie inside.
_PLACES = {
    "<venv>": sys.prefix,
    "<python>": sys.base_prefix,
    "<root>": str(RECORDINGS.parents[2]),
    "<home>": str(Path.home()),
}


@dataclass(frozen=True)
class Event:
    """One line of a recording: a look at the job, or stacks that were taken after it."""

    at: float
    job: JobSnapshot | None = None
    settings: Identity | None = None
    work: dict[int, Work] = field(default_factory=dict)
    samples: dict[int, Sample] = field(default_factory=dict)


def record_in(path):
    """Call it in a sentinel before its monitor starts."""
    from ddp_watchdog.monitor import loop

    def note(**facts):
        with open(path, "a") as log:
            log.write(f"{encode(Event(time.monotonic(), **facts))}\n")

    class RecordedSource(loop.JournalSource):
        def look(self):
            if job := super().look():
                work = {number: self.work(rank) for number, rank in job.ranks.items()}
                note(job=job, settings=self.settings, work=work)
            return job

        def sample(self, rank, native_samples):
            note(samples={rank: (sample := super().sample(rank, native_samples))})
            return sample

    loop.JournalSource = RecordedSource


def store(log, name):
    """Keep a job's log, without the paths and the name of the host that it ran on."""
    text = log.read_text().replace(str(log.parent), "/job")
    for placeholder, place in _PLACES.items():
        text = text.replace(place, placeholder)
    host = decode(text.partition("\n")[0], Event).settings.host
    path = RECORDINGS / f"{name}.jsonl.xz"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(text.replace(f'"{host}"', '"n1"').encode()))


class Replay:
    """An evidence source that shows each recorded look in turn, and is its own clock."""

    name, silent_before_end_s = "n1", 0.0

    def __init__(self, name, extra_looks=0):
        """The job stays in its last state for `extra_looks`, two a second, and is then gone."""
        text = lzma.decompress((RECORDINGS / f"{name}.jsonl.xz").read_bytes()).decode()
        for placeholder, place in _PLACES.items():
            text = text.replace(placeholder, place)
        self._events = [decode(line, Event) for line in text.splitlines()]
        looks = [event for event in self._events if event.job]
        looks += [replace(looks[-1], at=looks[-1].at + (n + 1) / 2) for n in range(extra_looks)]
        self._looks, self._latest = iter(looks), looks[0]
        self.said = []

    def watch(self):
        """Returns the conclusion that would have ended the job, or None."""
        mailbox, collector = MemoryMailbox({}, self), HostCollector(self, self)
        return Monitor(collector, NoReadings(), lambda *_: mailbox, self.said.append).watch()

    @property
    def now(self):
        return self._latest.at

    def monotonic(self):
        return self.now

    @property
    def settings(self):
        return self._latest.settings

    def look(self):
        event = next(self._looks, None)
        self._latest = event or self._latest
        return event and event.job

    def work(self, rank):
        return self._latest.work[rank.rank]

    def sample(self, rank, native_samples):
        """The one that was taken nearest in time."""
        taken = [event for event in self._events if rank in event.samples]
        nearest = min(taken, key=lambda event: abs(event.at - self.now), default=None)
        return nearest.samples[rank] if nearest else Sample()

    def prepare_end(self, samples):
        return samples

    def _do_nothing(self, *_):
        """Time passes only from one look to the next, and the ranks' reactions are recorded."""

    sleep = wait_for_a_death = note_silence = let_waits_time_out = _do_nothing
