"""A job as `ddp run` was given it."""

import os
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddp_launch.run.command import Layout, build_command
from ddp_launch.run.placement import place, room_on
from ddp_launch.run.rank_variables import free_port, with_rank_variables
from ddp_watchdog.launch.commands import Command, Launcher
from ddp_watchdog.launch.hosts import Slots
from ddp_watchdog.launch.settings import FIRST_PLACEMENT


@dataclass(frozen=True)
class JobSpec:
    """All that `ddp run` needs to build the command of each attempt."""

    launcher: Launcher
    layout: Layout  # without hosts
    hosts: list[Slots]
    per_host: int | None
    variables: dict[str, str]
    program: Sequence[str]
    run_dir: Path
    min_ranks: int | None = None  # the fewest to go on with, once a host is lost
    port: int = field(default_factory=free_port)  # for a program that opens a store of torch's
    prelude: str = ""  # for the shell that starts each rank

    @property
    def host_names(self) -> list[str]:
        """The names of all hosts, including the spare ones."""
        return [slots.host for slots in self.hosts] or [socket.gethostname()]

    def ranks_without(self, left_out: Collection[str]) -> int:
        """Return how many ranks fit on the other hosts, or 0 if that is too few."""
        wanted = self.layout.ranks
        room = sum(room_on(self.hosts, wanted, self.per_host, left_out).values())
        return min(room, wanted) if room >= (self.min_ranks or wanted) else 0

    def placed(self, left_out: Collection[str]) -> dict[str, int]:
        """Return the number of ranks of each host that gets any, with rank 0's host first."""
        if not self.hosts:
            return {self.host_names[0]: self.layout.ranks}
        ranks = self.ranks_without(left_out) if left_out else self.layout.ranks
        return place(ranks, self.hosts, self.per_host, left_out)

    def command(
        self, left_out: Collection[str] = (), first_counts: Sequence[int] = (), **variables: str
    ) -> Command:
        """`first_counts` are the hosts' ranks in the first attempt that had as many as this one."""
        placed = self.placed(left_out)
        layout = replace(
            self.layout, ranks=sum(placed.values()), hosts=placed if self.hosts else {}
        )
        variables = self.variables | variables
        if len(first_counts) > 1 and list(first_counts) != list(placed.values()):
            # The ranks keep their number of threads, so a host may have more of those than cores.
            layout = replace(layout, bind="none" if layout.bind == "auto" else layout.bind)
            variables.setdefault("OMP_WAIT_POLICY", os.environ.get("OMP_WAIT_POLICY", "PASSIVE"))
            variables[FIRST_PLACEMENT] = ",".join(map(str, first_counts))
        given = os.environ | variables
        program = with_rank_variables(
            self.program,
            family=self.launcher.family,
            hosts=layout.hosts,
            port=self.port,
            given=given,
            prelude=self.prelude,
        )
        return build_command(self.launcher, layout, variables, program)
