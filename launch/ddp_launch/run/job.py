"""A job as `ddp run` was given it."""

import os
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ddp_launch.run.command import Layout, build_command
from ddp_launch.run.placement import place
from ddp_launch.run.rank_variables import free_port, with_rank_variables
from ddp_watchdog.launch.commands import Command, Launcher
from ddp_watchdog.launch.hosts import Slots, short_name
from ddp_watchdog.model.errors import UsageError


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
    port: int = field(default_factory=free_port)  # for a program that opens a store of torch's
    prelude: str = ""  # for the shell that starts each rank

    @property
    def host_names(self) -> list[str]:
        """The names of all hosts, including the spare ones."""
        return [slots.host for slots in self.hosts] or [socket.gethostname()]

    def hosts_in_use(self, left_out: Collection[str]) -> list[str]:
        """List the hosts that get ranks, with rank 0's first."""
        return list(self._placed(left_out)) or self.host_names

    def _placed(self, left_out: Collection[str]) -> dict[str, int]:
        names = [host for host in self.host_names if short_name(host) in map(short_name, left_out)]
        return place(self.layout.ranks, self.hosts, self.per_host, names) if self.hosts else {}

    def command(self, left_out: Collection[str] = (), **variables: str) -> Command:
        layout = replace(self.layout, hosts=self._placed(left_out))
        variables = self.variables | variables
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

    def fits_without(self, left_out: Collection[str]) -> bool:
        known = {short_name(slots.host) for slots in self.hosts}
        try:
            return known.issuperset(map(short_name, left_out)) and bool(self._placed(left_out))
        except UsageError:
            return False
