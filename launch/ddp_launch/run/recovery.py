"""After a failure, makes a checkpoint of the newest step that all ranks left in memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from ddp_launch.checkpoint_store import part_name
from ddp_launch.helper.slots import Copy
from ddp_launch.run.fetching import send, send_file
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.report.phrases import name_ranks
from ddp_watchdog.supervise.channel import answer_to
from ddp_watchdog.supervise.helpers import Helpers
from ddp_watchdog.supervise.outcome import say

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


def newest_whole(copies: Sequence[HostCopy]) -> list[BackupSet]:
    """For each folder, find the newest step of which every rank has a copy."""
    by_folder: defaultdict[str, defaultdict[int, dict[int, HostCopy]]]
    by_folder = defaultdict(lambda: defaultdict(dict))
    sizes = {copy.owner.folder: copy.owner.ranks for _, copy in copies}
    for host, copy in copies:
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


def recover(helpers: Helpers, backup: BackupSet, first_host: str) -> None:
    """Write the backup as a checkpoint on `first_host`, where rank 0 will look for it."""
    fallback = "so the last checkpoint is all there is to resume from"
    if not backup.step:
        missing = f" of {name_ranks(backup.lost)}" if backup.lost else ""
        say(f"ddp run: no memory holds the state{missing} any more, {fallback}.")
        return
    target = first_host if first_host in helpers.hosts else backup.parts[0][0]
    partial = None
    try:
        asked = helpers.ask(target, "begin_checkpoint", backup.folder, backup.step)
        if partial := answer_to(asked, _limit_s(backup)):
            place = _write(helpers, backup, target, Path(partial))
            say(f"ddp run: saved step {backup.step} from memory, as {place}")
    except OSError as error:
        say(f"ddp run: step {backup.step} could not be saved from memory ({error}), {fallback}.")
        with ignoring(OSError):
            partial and helpers.call(target, "abandon_checkpoint", partial)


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
    for (host, copy), path, write in zip(backup.parts, paths, writes, strict=True):
        if not (digest := answer_to(write, _limit_s(backup))):
            digest = send(helpers, host, copy.part, target, str(path))
            for companion in copy.owner.companions:
                send_file(helpers, host, target, Path(companion))
        sums[path.name] = digest
    host, copy = backup.parts[0]
    manifest = helpers.call(host, "read", asdict(copy.manifest))
    asked = helpers.ask(target, "commit_checkpoint", str(partial), manifest, sums)
    return str(answer_to(asked, _limit_s(backup)))
