"""Moves files between hosts that share no folder, through their helpers."""

import base64
import hashlib
import uuid
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from ddp_launch.helper import files
from ddp_launch.helper.slots import Extent
from ddp_watchdog.model.run_folder import REPORT_NAME
from ddp_watchdog.report.storage import shelve
from ddp_watchdog.supervise.helpers import Helpers
from ddp_watchdog.supervise.outcome import say


def send(
    helpers: Helpers, source: str, extents: Iterable[Extent], to: str | None, path: str
) -> str:
    """Replace `path` on the host `to`, or on this one. Returns the checksum, or raises OSError."""

    def call_on_target(name: str, *arguments: str) -> None:
        helpers.call(to, name, *arguments) if to else files.HANDLERS[name](*arguments)

    aside = str(Path(path).with_name(f".{uuid.uuid4().hex}"))
    digest = hashlib.sha256()
    call_on_target("append", aside, "")
    for chunk in (chunk for extent in extents for chunk in files.chunks_of(extent)):
        call_on_target("append", aside, text := helpers.call(source, "read", asdict(chunk)))
        digest.update(base64.b64decode(text))
    call_on_target("replace", aside, path)
    return digest.hexdigest()


def send_file(helpers: Helpers, source: str, path: Path, to: str | None, place: Path) -> None:
    """Copy the file at `path` on the host `source`, if there is one, to `place` on the other."""
    if found := helpers.call(source, "listing", str(path.parent)).get(path.name):
        send(helpers, source, [Extent(str(path), 0, found[0])], to, str(place))


def fetch_results(helpers: Helpers, host: str) -> bool:
    """Copy here the files that rank 0 wrote on a host that does not share our run folder.

    Returns False if that failed.
    """
    run_dir = helpers.run_dir
    if host not in helpers.hosts or helpers.shares_folder(host):
        return True
    try:
        before = helpers.files_at_start(host)
        now = helpers.call(host, "listing", str(run_dir))
        if names := [name for name in now if now[name] != before.get(name) and name != REPORT_NAME]:
            run_dir.mkdir(parents=True, exist_ok=True)
            shelve(run_dir, names)  # they may be another run's
            for name in names:
                send_file(helpers, host, run_dir / name, None, run_dir / name)
            say(f"ddp run: fetched {', '.join(sorted(names))} from host {host}.")
    except OSError as error:
        say(f"ddp run: could not fetch the results ({error}). They are in {run_dir} on {host}.")
        return False
    return True
