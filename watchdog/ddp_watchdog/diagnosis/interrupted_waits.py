"""Treats a rank whose call failed in Gloo or NCCL as a victim that still waits in that call."""

from dataclasses import replace

from ddp_watchdog.model.evidence import GAVE_UP, Call, Counts, Failure, RankSnapshot
from ddp_watchdog.model.route import Route

_SHORTEST_TIMEOUT_S = 3.0


def still_waiting(rank: RankSnapshot, route: Route, silent_s: float) -> RankSnapshot:
    """Put an ended rank back in its unfinished call. The job had been silent for `silent_s`."""
    failure = rank.failure
    calls = _unfinished(rank, route.is_on_gpus)
    if failure is None:  # the launcher may have ended it before it could record its error
        if not (route.library and calls and (calls[0].collective or rank.polled)) or rank.waits:
            return rank
        in_hook = any(frame.function == "_on_exception" for frame in rank.last_stack)
        return replace(rank, waits=calls, last_stack=() if in_hook else rank.last_stack)
    failure = _caused_by_nccl(rank, failure, route, silent_s) or failure
    if failure.kind not in GAVE_UP:
        return rank
    if not calls and failure.kind == "timeout":  # in the program's own use of the store, perhaps
        return replace(rank, failure=replace(failure, kind="exception"))
    return replace(rank, failure=failure, waits=calls, polled=(), finalising=False)


def before_its_release(rank: RankSnapshot) -> RankSnapshot:
    """Put a rank back in the call that timed out, if NCCL's abort let it run on to its end."""
    if rank.library_failure != "timeout" or not rank.finalising:
        return rank
    return replace(rank, alive=True, finalising=False, waits=_unfinished(rank, is_on_gpu=True))


def _caused_by_nccl(
    rank: RankSnapshot, failure: Failure, route: Route, silent_s: float
) -> Failure | None:
    """Return the failure as a timeout or a lost connection, if it follows from one in NCCL.

    NCCL's watchdog aborts the process. Under torchrun it first releases the kernels, so the program
    runs on with wrong values, and may raise any error.
    """
    if (failure.kind, failure.message) == ("signal", "Aborted") and route.is_on_gpus:
        # A rank cannot note NCCL's failure while its main thread holds the GIL.
        waited = (rank.polled or rank.waits) and silent_s >= _SHORTEST_TIMEOUT_S
        kind = rank.library_failure or (waited and "timeout")
        return replace(failure, kind=kind, message=f"{route.library} aborted it") if kind else None
    if rank.library_failure and failure.kind in ("exception", *GAVE_UP):
        return replace(failure, kind=rank.library_failure)
    return None


def _unfinished(rank: RankSnapshot, is_on_gpu: bool) -> tuple[Call, ...]:
    """Return the call that the rank was last seen to wait for. On a GPU there may be several."""

    def is_done(call: Call) -> bool:
        return call.collective and call.seq <= rank.counts.get(call.comm, Counts()).completed

    collectives = (call for call in rank.recent if call.collective and not is_done(call))
    message = (call for call in rank.recent[-1:] if not call.collective)
    # Tests are journalled a few times a second, so the latest may be of a call that has ended.
    seen = [*rank.waits, *(call for call in rank.polled if not is_done(call))]
    calls = seen if seen and is_on_gpu else [*seen, *message, *collectives, *rank.polled][:1]
    if rank.step_is_counted:
        calls = [call._replace(step=rank.step) for call in calls]
    return tuple(call._replace(main=True, either=False) for call in calls)
