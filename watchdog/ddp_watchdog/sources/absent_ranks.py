"""Finds the processes of ranks that others wait for in `init`, and that have no journal yet."""

from collections.abc import Collection

from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.system.processes import Process

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh")


def find_absent(
    settings: Identity, absent: list[int], known: Collection[int]
) -> dict[int, Process]:
    """Among the launcher's descendants. `known` are the pids of the ranks that have a journal."""
    if not settings.parent:
        return {}
    others = [process for process in settings.parent.descendants() if process.pid not in known]
    if not settings.rank_variable:
        # multiprocessing names no rank, so only a lone candidate for a lone place is certain.
        spawned = [
            process
            for process in others
            if process.parent() == settings.parent and "--multiprocessing-fork" in process.command()
        ]
        return {absent[0]: spawned[0]} if len(absent) == len(spawned) == 1 else {}
    found: dict[int, Process] = {}
    for process in others:  # parents come before their children
        number = process.environment().get(settings.rank_variable, "")
        rank = int(number) if number.isdecimal() else -1
        if rank in absent and (rank not in found or found[rank].name in _SHELLS):
            found[rank] = process
    return found
