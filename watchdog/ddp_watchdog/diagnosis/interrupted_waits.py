"""Treats a rank whose call failed in Gloo or NCCL as a victim that still waits in that call."""

from dataclasses import replace

from ddp_watchdog.model.evidence import GAVE_UP, Call, Counts, RankSnapshot
from ddp_watchdog.model.route import Route

_SHORTEST_TIMEOUT_S = 3.0


def still_waiting(rank: RankSnapshot, route: Route, silent_s: float) -> RankSnapshot:
    """Put an ended rank back in its unfinished call. The job had been silent for `silent_s`."""
    failure = rank.failure
    calls = _unfinished(rank)
    if failure is None:  # the launcher may have ended it before it could record its error
        if not (route.library and calls and calls[0].collective) or rank.waits:
            return rank
        in_hook = any(frame.function == "_on_exception" for frame in rank.last_stack)
        return replace(rank, waits=calls, last_stack=() if in_hook else rank.last_stack)
    # NCCL's own watchdog aborts a rank whose call has outlasted the program's timeout.
    aborted = route.library == "NCCL" and (failure.kind, failure.message) == ("signal", "Aborted")
    if aborted and (rank.polled or rank.waits) and silent_s >= _SHORTEST_TIMEOUT_S:
        failure = replace(failure, kind="timeout", message="NCCL aborted it")
    if failure.kind not in GAVE_UP:
        return rank
    if not calls and failure.kind == "timeout":  # in the program's own use of the store, perhaps
        return replace(rank, failure=replace(failure, kind="exception"))
    return replace(rank, failure=failure, waits=calls, polled=(), finalising=False)


def _unfinished(rank: RankSnapshot) -> tuple[Call, ...]:
    """Return the call that the rank was last seen to wait for, as a tuple of one or none."""

    def is_done(call: Call) -> bool:
        return call.collective and call.seq <= rank.counts.get(call.comm, Counts()).completed

    collectives = (call for call in rank.recent if call.collective and not is_done(call))
    message = (call for call in rank.recent[-1:] if not call.collective)
    # Tests are journalled a few times a second, so the latest may be of a call that has ended.
    polled = (call for call in rank.polled if not is_done(call))
    calls = [*rank.waits, *polled, *message, *collectives, *rank.polled]
    if calls and rank.step_is_counted:
        calls[0] = calls[0]._replace(step=rank.step)
    return tuple(call._replace(main=True, either=False) for call in calls[:1])
