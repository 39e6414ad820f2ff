"""Names the lock of a window that ranks wait for, and the line at which its holder took it."""

from ddp_watchdog.diagnosis.window_locks import find_lock_waits
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import ANY, Call
from ddp_watchdog.report.explain.common import Explanation, waiting_line
from ddp_watchdog.report.explain.sides import at_line, line_of


def held_lock(conclusion: Conclusion) -> Explanation | None:
    """If a culprit holds a lock that a rank waits for. The summary has no capital or full stop."""
    for waiter, wait in find_lock_waits(conclusion.job).items():
        for holder in wait.holders.keys() & set(conclusion.verdict.culprits):
            return _explain(conclusion, waiter, holder, wait.holders[holder])
    return None


def _explain(conclusion: Conclusion, waiter: int, holder: int, lock: Call) -> Explanation:
    target = "every rank's" if lock.peer == ANY else f"rank {lock.peer}'s"
    taken, wanted = at_line(line_of(lock)), at_line(waiting_line(conclusion, waiter))
    call = next(iter(conclusion.rank(holder).waits), None)
    before = f"the {call.op}{at_line(waiting_line(conclusion, holder))}" if call else "it finishes"
    advice = f"Let rank {holder} unlock the window before {before}."
    if call and call.op.startswith("win_") and not call.collective:
        advice = "Take the locks in one order on every rank, or hold only one at a time."
    return Explanation(
        f"rank {holder} holds the {lock.arguments} lock on {target} window that it took{taken}, "
        f"and rank {waiter} waits for it{wanted}",
        [],
        [advice],
    )
