"""Whether a failed job is worth another attempt, and what to change. No I/O."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ddp_watchdog.launch.hosts import short_name
from ddp_watchdog.launch.settings import REROUTE
from ddp_watchdog.model.route import Choice, Route
from ddp_watchdog.report.phrases import name_hosts
from ddp_watchdog.report.record import Report
from ddp_watchdog.supervise.supervisor import KILLED

_IN_THE_PROGRAM = ("mismatch", "deadlock", "exited", "diverged")
_MOST_ALIKE = 3  # a host may be left out after the second failure, so allow a third


@dataclass(frozen=True)
class RestartDecision:
    """Whether to restart, and the reason to print either way."""

    restart: bool
    reason: str


def may_recover(report: Report | None) -> bool:
    """Whether the state that the ranks left in memory can be trusted."""
    refused = report and any(rank.failure == "refusal" for rank in report.blamed)  # as for NaN
    return not (refused or (report and report.cause.value in _IN_THE_PROGRAM))


def _exception_name(traceback: str) -> str:
    _, _, last_line = traceback.strip().rpartition("\n")
    name, _, _ = last_line.partition(":")
    return name


class RestartPolicy:
    """Remembers a job's failures, to choose the hosts and network of its next attempt."""

    def __init__(self, ranks_without: Callable[[Collection[str]], int]) -> None:
        """`ranks_without` says how many ranks the job would have without some hosts, or 0."""
        self._ranks_without = ranks_without
        self.choice: Choice | None = None  # to replace the user's
        self.left_out: list[str] = []
        self._untried: list[Choice] | None = None
        self._seen: Counter[object] = Counter()
        self._blame: Counter[str] = Counter()

    @property
    def variables(self) -> dict[str, str]:
        """What tells the ranks of the next attempt to take another network, if they must."""
        return {REROUTE: f"{self.choice.transport}:{self.choice.iface}"} if self.choice else {}

    def after(
        self, report: Report | None, exit_code: int, reached: object = None, is_killed: bool = False
    ) -> RestartDecision:
        """Decide whether to restart after this failure.

        `reached` tells how far the job got, for a program whose journal has no step. `is_killed`
        says that it was ended from outside, whatever the exit code.
        """
        if report is None:
            if is_killed or exit_code < 0 or KILLED < exit_code <= KILLED + 64:
                return RestartDecision(True, "the job was killed")
            return RestartDecision(False, "it left no report, so its options or input are at fault")
        cause = report.cause.value
        if cause in _IN_THE_PROGRAM:
            return RestartDecision(False, f"the program would fail in the same way ({cause})")
        if cause == "cancelled":
            if len(report.hosts) < report.transport.hosts:
                return RestartDecision(
                    True, "the launcher ended the job, and a host was not heard from"
                )
            return RestartDecision(False, "the job was cancelled")
        if report.collective and report.collective.op == "finalize" and not report.waiting:
            return RestartDecision(False, "every rank had finished its work")
        if cause == "transport":
            return self._reroute(report.transport)
        for rank in report.blamed[:1]:
            if rank.failure == "refusal":
                return RestartDecision(False, "its input or settings must change first")
            raised = rank.failure == "exception"
            kind = _exception_name(rank.traceback) if raised else ""
            place = cause, kind, (reached if rank.step is None else rank.step), rank.stack[:1]
            if raised or rank.step is not None or rank.stack:
                self._seen[place] += 1
            if raised and self._seen[place] > 1:
                return RestartDecision(False, "the same exception came at the same step")
            if self._seen[place] >= _MOST_ALIKE:
                return RestartDecision(
                    False, f"it failed {_MOST_ALIKE} times at the same step and line"
                )
        return self._avoid({rank.host for rank in report.blamed}, cause)

    def without(
        self, lost: Collection[str], decision: RestartDecision, may_live: bool = True
    ) -> RestartDecision:
        """Also leave out the hosts whose helpers have gone, which a verdict may not name.

        If they `may_live`, and the ranks do not fit without them, they are tried again.
        """
        known = set(map(short_name, self.left_out))
        lost = sorted(host for host in lost if short_name(host) not in known)
        if not (decision.restart and lost):
            return decision
        if not self._ranks_without([*self.left_out, *lost]):
            return decision if may_live else _too_few_without(lost)
        self.left_out += lost
        return RestartDecision(
            True, f"{decision.reason}, and now without the lost {name_hosts(lost)}"
        )

    def _reroute(self, route: Route) -> RestartDecision:
        """After a transport failure, restart on the next network that has not been tried."""
        if self._untried is None:
            self._untried = list(route.alternatives)
        if route.overruled_by:
            return RestartDecision(False, f"your own {route.overruled_by[0]} fixes the transport")
        if not self._untried:
            return RestartDecision(False, "there is no other network that all hosts share")
        self.choice = self._untried.pop(0)
        return RestartDecision(True, f"the transport failed, so now with {self.choice.options}")

    def _avoid(self, hosts: set[str], cause: str) -> RestartDecision:
        """Restart, without any host that is unreachable or has been blamed before."""
        self._blame.update(hosts)
        # The launcher itself would hang on a host that does not answer.
        suspects = sorted(h for h in hosts if self._blame[h] > 1 or cause == "unreachable")
        # Only a host that is lost is worth going on with fewer ranks.
        fewest = 1 if cause == "unreachable" else self._ranks_without(self.left_out) or 1
        if suspects and self._ranks_without([*self.left_out, *suspects]) >= fewest:
            self.left_out += suspects
            return RestartDecision(True, f"{cause}, so now without {name_hosts(suspects)}")
        return (
            _too_few_without(suspects) if cause == "unreachable" else RestartDecision(True, cause)
        )


def _too_few_without(hosts: Collection[str]) -> RestartDecision:
    return RestartDecision(False, f"the ranks do not fit without {name_hosts(hosts)}")
