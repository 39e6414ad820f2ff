"""Runs a host's `Joining` beside its monitor, which may be busy waiting for those very peers."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.joining import Joining
from ddp_watchdog.peers.relay import open_mailbox
from ddp_watchdog.sources.journal_source import JournalSource
from ddp_watchdog.system.adapters import read_addresses

_SHORTEST_GAP_S, _LONGEST_GAP_S = 0.1, 5.0


@contextlib.contextmanager
def finding_peers(folder: JournalFolder) -> Iterator[None]:
    stopping = threading.Event()
    thread = threading.Thread(target=_find, args=(folder, stopping), name="ddp-join", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(_LONGEST_GAP_S)


def _find(folder: JournalFolder, stopping: threading.Event) -> None:
    source, started = JournalSource(folder), time.monotonic()
    if not source.look() or not (settings := source.settings).finds_peers:
        return
    mailbox = open_mailbox(Path(settings.job_folder).with_name("joining"), settings.share_evidence)
    own_names = {settings.host, settings.host.partition(".")[0], *read_addresses()}
    joining = Joining(mailbox, frozenset(own_names - {"localhost", "127.0.0.1", "::1"}))
    with ignoring(Exception):
        while (job := source.look()) and source.settings.route.hosts != 1:
            failing = job.has_a_death or any(rank.failure for rank in job.ranks.values())
            if source.joined or (failing and source.settings.rank == 0):
                break
            if joined := joining.step(source.settings):
                folder.save_joined(joined)
            gap_s = min(max((time.monotonic() - started) / 20, _SHORTEST_GAP_S), _LONGEST_GAP_S)
            if joined or stopping.wait(gap_s):
                break
    joining.leave()
