"""Puts names to the addresses in compiled ranks' records. It is slow, so only a report does it."""

import re
from dataclasses import replace

from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Failure, Frame, RankSnapshot, Stack
from ddp_watchdog.model.frames import telling_frame
from ddp_watchdog.model.host_evidence import HostEvidence
from ddp_watchdog.system.symbols import is_address, named

_FORTRAN_FILE = re.compile(r"\.f(or|tn|pp|\d\d)?$", re.IGNORECASE)
_IN_A_MODULE = re.compile(r"__(\w+?)_MOD_(\w+)")


def with_symbols(conclusion: Conclusion) -> Conclusion:
    job, verdict, evidence = conclusion.job, conclusion.verdict, conclusion.evidence
    return replace(
        conclusion,
        job=replace(job, ranks={number: _rank(rank) for number, rank in job.ranks.items()}),
        verdict=replace(verdict, versions={r: _call(c) for r, c in verdict.versions.items()}),
        evidence=replace(evidence, hosts=list(map(_host, evidence.hosts))),
    )


def _named(stack: Stack) -> Stack:
    """Without the `main` that gfortran puts around a program, and the runtime that it links in."""
    frames = named(stack)
    frames = (
        tuple(frame for frame in frames if not frame.function.startswith("_gfortran")) or frames
    )
    if len(frames) > 1 and frames[-1].function == "main" and _FORTRAN_FILE.search(frames[-1].file):
        frames = frames[:-1]
    return tuple(map(_as_in_fortran, frames))


def _as_in_fortran(frame: Frame) -> Frame:
    """Undoes what gfortran does to the names of procedures."""
    in_fortran = _FORTRAN_FILE.search(frame.file)
    if frame.function == "MAIN__" or (in_fortran and frame.function == "main"):
        return replace(frame, function="the main program")
    if found := _IN_A_MODULE.fullmatch(frame.function):
        return replace(frame, function="::".join(found.groups()))
    return replace(frame, function=frame.function.removesuffix("_")) if in_fortran else frame


def _host(host: HostEvidence) -> HostEvidence:
    samples = {rank: replace(s, stack=_named(s.stack)) for rank, s in host.samples.items()}
    return replace(host, samples=samples)


def _rank(rank: RankSnapshot) -> RankSnapshot:
    sites = [call.site for call in rank.waits if call.site]
    if not (rank.failure or rank.noted or rank.last_stack or any(map(is_address, sites))):
        return rank
    return replace(
        rank,
        waits=tuple(map(_call, rank.waits)),
        failure=_failure(rank.failure),
        noted=_failure(rank.noted),
        last_stack=_named(rank.last_stack),
    )


def _failure(failure: Failure | None) -> Failure | None:
    return failure and replace(failure, stack=_named(failure.stack))


def named_frame(frame: Frame) -> Frame | None:
    """Return the line of an address in a compiled program, and any other frame as it is."""
    return telling_frame(_named((frame,))) if is_address(frame) else frame


def _call(call: Call) -> Call:
    return call._replace(site=named_frame(call.site)) if call.site else call
