"""After a failure, makes a checkpoint of the newest step that all ranks left in memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from ddp_launch.checkpoint_store import COPIES, part_name
from ddp_launch.helper.slots import Copy
from ddp_launch.run.fetching import send, send_file
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.report.phrases import name_ranks
from ddp_watchdog.supervise.channel import answer_to
from ddp_watchdog.supervise.helpers import Helpers
from ddp_watchdog.supervise.outcome import say

FALLBACK = "so the last checkpoint is all there is to resume from"
_WRITE_S = 60.0
_SLOWEST_BYTES_PER_S = 1 << 20

HostCopy = tuple[str, Copy]  # with the host that has it


@dataclass(frozen=True)
class BackupSet:
    """The ranks' copies in memory of one step, for one folder of checkpoints."""

    folder: str
    step: int  # 0 if there is no step of which every rank has a copy
    parts: list[HostCopy]  # by rank
    lost: list[int]  # the ranks of which nothing is left


def _has_the_originals(copy: Copy) -> bool:
    return any(place == here for place, here in copy.owner.companions)


def newest_whole(copies: Sequence[HostCopy]) -> list[BackupSet]:
    """For each folder, find the newest step of which every rank has a copy."""
    by_folder: defaultdict[str, defaultdict[int, dict[int, HostCopy]]]
    by_folder = defaultdict(lambda: defaultdict(dict))
    sizes = {copy.owner.folder: copy.owner.ranks for _, copy in copies}
    # Of a rank's own copy and its partner's, take the one whose host has the companions themselves.
    for host, copy in sorted(copies, key=lambda held: _has_the_originals(held[1])):
        by_folder[copy.owner.folder][copy.step][copy.owner.rank] = host, copy
    found = []
    for folder, by_step in by_folder.items():
        ranks = range(sizes[folder])
        lost = sorted(set(ranks).difference(*by_step.values()))
        step = max((s for s, parts in by_step.items() if len(parts) == len(ranks)), default=0)
        found.append(BackupSet(folder, step, [by_step[step][r] for r in ranks if step], lost))
    return found


def find_backups(helpers: Helpers) -> list[BackupSet]:
    answers = helpers.call_all("copies").items()
    return newest_whole([(h, c) for h, a in answers for c in msgspec.convert(a, list[Copy])])


def recover(helpers: Helpers, backup: BackupSet, next_hosts: Sequence[str]) -> None:
    """Write the backup as a checkpoint on the first of the next attempt's hosts, for rank 0.

    If the second does not share the folder, it gets a copy, in case the first is lost next.
    """
    if not backup.step:
        missing = f" of {name_ranks(backup.lost)}" if backup.lost else ""
        say(f"ddp run: no memory holds the state{missing} any more, {FALLBACK}.")
        return
    first, *others = [host for host in next_hosts if host in helpers.hosts] or [backup.parts[0][0]]
    try:
        if place := _save(helpers, backup, first, Path(backup.folder)):
            say(f"ddp run: saved step {backup.step} from memory, as {place}")
    except OSError as error:
        say(f"ddp run: step {backup.step} could not be saved from memory ({error}), {FALLBACK}.")
    if others and not (helpers.shares_folder(first) and helpers.shares_folder(others[0])):
        with ignoring(OSError):
            _save(helpers, backup, others[0], Path(backup.folder, COPIES))


def _save(helpers: Helpers, backup: BackupSet, target: str, folder: Path) -> str | None:
    """Return the new checkpoint's path, or None if that folder has one that is at least as new."""
    asked = helpers.ask(target, "begin_checkpoint", str(folder), backup.step)
    if not (partial := answer_to(asked, _limit_s(backup))):
        return None
    try:
        return _write(helpers, backup, target, Path(partial))
    except OSError:
        with ignoring(OSError):
            helpers.call(target, "abandon_checkpoint", partial)
        raise


def _limit_s(backup: BackupSet) -> float:
    size = sum(extent.size for _, copy in backup.parts for extent in copy.part)
    return _WRITE_S + size / _SLOWEST_BYTES_PER_S


def _write(helpers: Helpers, backup: BackupSet, target: str, partial: Path) -> str:
    """Write and commit the checkpoint, and return its path.

    Each host writes its own parts if it sees the folder. Any other part is sent to `target`.
    """
    paths = [partial / part_name(copy.owner.rank) for _, copy in backup.parts]
    writes = [
        helpers.ask(host, "write_part", [*map(asdict, copy.part)], str(path))
        for (host, copy), path in zip(backup.parts, paths, strict=True)
    ]
    sums = {}
    sent_from = set()
    for (host, copy), path, write in zip(backup.parts, paths, writes, strict=True):
        if not (digest := answer_to(write, _limit_s(backup))):
            digest = send(helpers, host, copy.part, target, str(path))
            sent_from.add(host)
        sums[path.name] = digest
    host, copy = backup.parts[0]
    for place, here in copy.owner.companions:
        if partial.parent != Path(backup.folder):  # a second copy holds its companions itself
            send_file(helpers, host, Path(here), target, partial / Path(place).name)
        elif host in sent_from or here != place:
            send_file(helpers, host, Path(here), target, Path(place))
    manifest = helpers.call(host, "read", asdict(copy.manifest))
    asked = helpers.ask(target, "commit_checkpoint", str(partial), manifest, sums)
    return str(answer_to(asked, _limit_s(backup)))
