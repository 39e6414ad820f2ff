"""The loop that watches one job's ranks on one host."""

import contextlib
import math
import os
import select
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ddp_watchdog import patience
from ddp_watchdog.diagnosis import (
    SAME_MOMENT_S,
    Cause,
    Verdict,
    explain_silence,
    find_proved_fault,
)
from ddp_watchdog.evidence import JobSnapshot
from ddp_watchdog.explanation import Findings, warning
from ddp_watchdog.observer import Observer
from ddp_watchdog.processes import Process, terminate
from ddp_watchdog.report import build_report, save_report
from ddp_watchdog.spool import Spool
from ddp_watchdog.stacks import Sample, sample_rank
from ddp_watchdog.text import render

_TICK_S = 0.5
_GRACE_S = 2.0  # for the other ranks to reach the call in which they will wait
_TERMINATE_S = 1.0
_SAMPLERS = 8


class Monitor:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._observer = Observer(spool)
        self._silence = patience.Silence()
        self._proved_since: float | None = None
        self._warned_this_silence = False
        self._warned_about: set[object] = set()

    def run(self) -> None:
        """Return once the job has ended, by itself or by our hand."""
        previous = time.monotonic()
        while job := self._observer.look():
            now = time.monotonic()
            # A long gap means that we were suspended, and the job with us.
            self._silence.advance(job, min(now - previous, 2 * _TICK_S))
            previous = now
            proved = find_proved_fault(job)
            findings = self._weigh_proof(job, proved) if proved else self._weigh_silence(job)
            if findings:
                self._conclude(findings)
                return
            living = [
                p for p in map(self._observer.process, self._observer.identities) if p.state()
            ]
            if living:
                _wait_for_a_death(living, SAME_MOMENT_S / 3 if proved else _TICK_S)
            elif not proved and not any(rank.alive for rank in job.ranks.values()):
                break
        self._spool.remove()

    def _weigh_proof(self, job: JobSnapshot, verdict: Verdict) -> Findings | None:
        if self._proved_since is None:
            self._proved_since = time.monotonic()
        age_s = time.monotonic() - self._proved_since
        living = [rank for rank in job.ranks.values() if rank.alive]
        settled = all(rank.waits or rank.finalising for rank in living)
        if verdict.cause is Cause.CANCELLED:
            # Ranks that handle the signal may be saving their work.
            ready = not living or (settled and age_s >= _GRACE_S)
        elif verdict.cause is Cause.EXITED:
            ready = age_s >= _GRACE_S
        else:
            ready = not living or age_s >= (SAME_MOMENT_S if settled else _GRACE_S)
        if not ready:
            return None
        # After a death the launcher is already ending the job, and will not wait for py-spy.
        hurried = len(living) < len(job.ranks)
        return Findings(job, verdict, samples={} if hurried else self._sample(job, may_signal=True))

    def _weigh_silence(self, job: JobSnapshot) -> Findings | None:
        silence = self._silence
        self._proved_since = None
        if not silence.seconds:
            self._warned_this_silence = False
            return None
        timeout_s = patience.timeout_in_force(job, self._observer.settings.hang_timeout_s)
        window_s = timeout_s or 60.0
        if silence.wants_work_sample(window_s):
            work = {rank: self._observer.process(rank).work_done() for rank in job.ranks}
            silence.add_work_sample(work, window_s)

        verdict = explain_silence(job)
        limit_s = patience.limit_s(verdict, silence, timeout_s)
        if silence.seconds >= limit_s:
            return self._confirm(job, verdict)
        expected = any(rank.phase_timeout_s is not None for rank in job.ranks.values())
        worrying = verdict.waiting or (verdict.culprits and not patience.any_busy(verdict, silence))
        if silence.unusual and worrying and not expected and not self._warned_this_silence:
            self._warn(self._findings(job, verdict, may_signal=False), limit_s)
        return None

    def _confirm(self, job: JobSnapshot, verdict: Verdict) -> Findings | None:
        findings = self._findings(job, verdict, may_signal=True)
        if any(sample.at_debugger_prompt for sample in findings.samples.values()):
            self._silence.restart()
        # Sampling takes time, in which the job may have come back to life.
        if latest := self._observer.look():
            self._silence.advance(latest, 0.0)
        return findings if latest and self._silence.seconds else None

    def _findings(self, job: JobSnapshot, verdict: Verdict, may_signal: bool) -> Findings:
        activity = {rank: self._silence.activity(rank) for rank in verdict.culprits}
        samples = self._sample(job, may_signal)
        return Findings(job, verdict, self._silence.seconds, samples, activity)

    def _sample(self, job: JobSnapshot, may_signal: bool) -> dict[int, Sample]:
        def sample(rank: int) -> Sample:
            process = self._observer.process(rank)
            # A finalising Python has taken its signal handlers down, and would die of the signal.
            safe = may_signal and not job.ranks[rank].finalising
            return sample_rank(process, self._spool.files(process.pid), safe)

        ranks = [rank.rank for rank in job.ranks.values() if rank.alive and not rank.failure]
        with ThreadPoolExecutor(_SAMPLERS) as pool:
            return dict(zip(ranks, pool.map(sample, ranks), strict=True))

    def _warn(self, findings: Findings, limit_s: float) -> None:
        self._warned_this_silence = True
        culprits = findings.verdict.culprits
        subject = (findings.verdict.cause, culprits, findings.line if culprits else None)
        if subject not in self._warned_about:
            self._warned_about.add(subject)
            outlook = f" The limit is {limit_s:g} s." if math.isfinite(limit_s) else ""
            _say(f"ddp: warning: {warning(findings)}{outlook}")

    def _conclude(self, findings: Findings) -> None:
        report, run_dir = build_report(findings), Path(self._observer.settings.run_dir)
        try:
            save_report(report, run_dir)
            footer = f"Full report: ddp report {shlex.quote(str(run_dir))}"
        except OSError as error:
            footer = f"The report could not be saved in {run_dir}: {error.strerror}."
        _say(f"\n{render(report)}\n\nThe job was ended. {footer}")
        self._end_job(findings.verdict.culprits)

    def _end_job(self, culprits: tuple[int, ...]) -> None:
        ranks = {rank: self._observer.process(rank) for rank in self._observer.identities}
        children = [child for process in ranks.values() for child in process.descendants()]
        others = {rank: process for rank, process in ranks.items() if process.pid != os.getpid()}
        # Tidy up first: a scheduler may kill us the moment that a rank dies.
        for process in ranks.values():
            process.unlink_mpi_segments()
        self._spool.remove()  # ranks that raised take this as the sign to exit
        time.sleep(SAME_MOMENT_S)
        # The launcher names the first rank to die, so let that be a culprit.
        terminate((others[rank] for rank in culprits if rank in others), _TERMINATE_S)
        if any(process.state() for process in others.values()):
            time.sleep(SAME_MOMENT_S)
        terminate([*others.values(), *children], _TERMINATE_S)
        if len(others) < len(ranks):  # this loop runs in a rank's own thread
            os.kill(os.getpid(), signal.SIGKILL)


def _wait_for_a_death(processes: list[Process], timeout_s: float) -> None:
    poller = select.poll()
    with contextlib.ExitStack() as descriptors:
        try:
            for process in processes:
                descriptor = os.pidfd_open(process.pid)
                descriptors.callback(os.close, descriptor)
                poller.register(descriptor, select.POLLIN)
        except (OSError, AttributeError):  # one has just died, or the kernel has no pidfd
            timeout_s = min(timeout_s, SAME_MOMENT_S)
        poller.poll(timeout_s * 1000)


def _say(text: str) -> None:
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(f"{text}\n".encode(errors="replace"))
