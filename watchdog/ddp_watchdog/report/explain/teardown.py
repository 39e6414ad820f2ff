"""Explains a rank that has done its work and does not exit."""

import itertools
from dataclasses import replace

from ddp_watchdog.diagnosis.teardown import is_inside_mpi
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Teardown
from ddp_watchdog.model.frames import is_users_file, place_text, telling_frame
from ddp_watchdog.report.explain.common import Explanation, happened
from ddp_watchdog.report.explain.waits import wait_advice, wait_of_rank, wait_sentence
from ddp_watchdog.report.phrases import name_ranks

_STOP_IT = "Tell it to stop before the program ends, or start it with daemon=True."


def is_in_teardown(conclusion: Conclusion) -> bool:
    rank = conclusion.culprit
    return bool(
        rank.teardown or (rank.finalising and is_inside_mpi(rank.rank, conclusion.evidence))
    )


def in_teardown(conclusion: Conclusion, stalled: Explanation) -> Explanation:
    """Rewrites the words for a stall, whose advice about phases does not apply here."""
    culprit, library = conclusion.culprit, conclusion.evidence.route.library
    if culprit.teardown is Teardown.LIBRARY or is_inside_mpi(culprit.rank, conclusion.evidence):
        call = "destroy_process_group" if library else "MPI_Finalize"
        advice = f"Wait for every send, receive and non-blocking call before {call}."
        if library == "NCCL":
            advice += " Delete any CUDA graph that has captured a call."
        summary = f"{happened(conclusion, f'stalled in {call}')}."
        return Explanation(summary, stalled.evidence, [advice])
    opening = (
        f"{name_ranks(conclusion.verdict.culprits)} reached the end of the program, but could not "
        f"exit, on host {culprit.host}."
    )
    if (note := culprit.noted) and note.kind == "lingering":
        line = telling_frame(note.stack)
        where = f", at {place_text(line)}" if line else ""
        summary = f'{opening} Rank {culprit.rank} waits for its thread "{note.message}"{where}.'
        return Explanation(summary, stalled.evidence, [_STOP_IT])
    advice = wait_advice(conclusion)
    # The stack of a forked rank goes on into its parent's program.
    own = itertools.takewhile(lambda f: f.function != "_bootstrap", conclusion.stack(culprit.rank))
    if (line := telling_frame(tuple(own))) and is_users_file(line.file):
        opening += f" An exit handler is at {place_text(line)}."
    elif (wait := wait_of_rank(conclusion, culprit.rank)) and wait.kind == "child":
        line = telling_frame(conclusion.evidence.samples[culprit.rank].children.get(wait.pid, ()))
        advice = f"That child is at {place_text(line)}. " if line else ""
        advice += _STOP_IT
    return replace(stalled, summary=opening + wait_sentence(conclusion), advice=[advice])
