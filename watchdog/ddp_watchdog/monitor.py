"""The loop that watches one job's ranks on one host."""

import contextlib
import dataclasses
import math
import shlex
import time
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ddp_watchdog import host_facts, patience
from ddp_watchdog.diagnosis import SAME_MOMENT_S, explain_silence, find_proved_fault
from ddp_watchdog.ending import end_job
from ddp_watchdog.evidence import JobSnapshot
from ddp_watchdog.explanation import warning
from ddp_watchdog.findings import Findings, corrected_by_stacks
from ddp_watchdog.live import Publisher
from ddp_watchdog.observer import Observer
from ddp_watchdog.processes import wait_for_a_death
from ddp_watchdog.report import build_report, save_report
from ddp_watchdog.spool import Spool
from ddp_watchdog.stacks import Sample, sample_rank, with_dumped_stack
from ddp_watchdog.stragglers import Stragglers
from ddp_watchdog.text import render
from ddp_watchdog.verdict import Cause, Verdict

_TICK_S = 0.5
_GRACE_S = 2.0  # for the other ranks to reach the call in which they will wait
_UNSETTLED_GRACE_S = 10.0
_POLL_GAP_S = 1.5  # while proving an exit: a rank that tests this often is still testing
_SAMPLERS = 8
_NATIVE_SAMPLES = 2


class Monitor:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._observer = Observer(spool)
        self._silence = patience.Silence()
        self._stragglers = Stragglers()
        self._publisher = Publisher(spool.path.name)
        self._kills_before = host_facts.out_of_memory_kills()
        self._proof: tuple[Verdict, float] | None = None  # and since when
        self._inspect_at_s = 0.0  # the length of silence at which to sample again
        self._warned_this_silence = False
        self._warned_about: set[object] = set()

    def run(self) -> None:
        """Return once the job has ended, by itself or by our hand."""
        findings = self._watch()
        for sentence in self._stragglers.summary():
            _say(f"ddp: {sentence}")
        self._publisher.withdraw()
        if findings:
            try:
                self._report(findings)
            finally:  # a fault in the report must not leave the job hanging
                end_job(self._observer, findings.verdict.culprits)
        self._spool.remove()

    def _watch(self) -> Findings | None:
        previous, clock_s = time.monotonic(), 0.0
        while job := self._observer.look():
            now, settings = time.monotonic(), self._observer.settings
            # A long gap means that we were suspended, and the job with us.
            elapsed_s, previous = min(now - previous, 2 * _TICK_S), now
            clock_s += elapsed_s
            self._silence.advance(job, elapsed_s)
            self._publisher.publish(job, Path(settings.run_dir), settings.share_evidence)
            if sentence := self._stragglers.observe(job, clock_s):
                _say(f"ddp: warning: {sentence}")

            timeout_s = patience.timeout_in_force(job, self._observer.hang_timeout_s)
            self._measure(job, timeout_s or 60.0)
            # A test for a message can be given up, so only one for a collective proves anything.
            lately = self._silence.with_polls_as_waits(job, _POLL_GAP_S, collectives_only=True)
            proved = self._prove(lately)
            findings = (
                self._weigh_proof(lately, *proved)
                if proved
                else self._weigh_silence(job, timeout_s)
            )
            if findings:
                return findings
            if living := self._observer.living():
                wait_for_a_death(living, SAME_MOMENT_S / 3 if proved else _TICK_S)
            elif not proved and not any(rank.alive for rank in job.ranks.values()):
                break
        return None

    def _measure(self, job: JobSnapshot, window_s: float) -> None:
        if self._silence.wants_work_sample(window_s):
            work = {number: self._observer.work(rank) for number, rank in job.ranks.items()}
            self._silence.add_work_sample(work, window_s)

    def _prove(self, job: JobSnapshot) -> tuple[Verdict, float] | None:
        """The fault that stands proved, and for how many seconds it has."""
        verdict, (earlier, since) = find_proved_fault(job), self._proof or (None, time.monotonic())
        # A mismatch that MPI lets pass scrolls out of the journals. Keep the fullest sighting.
        if earlier and earlier.versions and earlier.call:
            same = verdict and verdict.call and verdict.call.seq == earlier.call.seq
            fuller = verdict and same and len(verdict.versions) >= len(earlier.versions)
            verdict = verdict if fuller else earlier
        # A message may be in flight, so an exit must hold up one and the same call throughout.
        if verdict and verdict.cause is Cause.EXITED and earlier and earlier.call != verdict.call:
            since = time.monotonic()
        self._proof = (verdict, since) if verdict else None
        return (verdict, time.monotonic() - since) if verdict else None

    def _weigh_proof(self, job: JobSnapshot, verdict: Verdict, age_s: float) -> Findings | None:
        living = [rank for rank in job.ranks.values() if rank.alive]
        at_rest = all(rank.waits or rank.finalising for rank in living)
        if verdict.cause is Cause.CANCELLED:
            # Ranks that handle the signal may be saving their work.
            ready = not living or (at_rest and age_s >= _GRACE_S)
        elif verdict.cause is Cause.EXITED:
            ready = age_s >= _GRACE_S
        else:
            grace_s = _GRACE_S if verdict.settled else _UNSETTLED_GRACE_S
            complete = at_rest and verdict.settled and not job.unseen
            ready = not living or age_s >= (SAME_MOMENT_S if complete else grace_s)
        if not ready:
            return None
        # After a death the launcher is already ending the job, and will not wait for py-spy.
        hurried = any(not (rank.alive or rank.finalising) for rank in job.ranks.values())
        return self._condemn(Findings(job, verdict, samples={} if hurried else self._sample(job)))

    def _weigh_silence(self, job: JobSnapshot, timeout_s: float) -> Findings | None:
        silence = self._silence
        if not silence.seconds:
            self._warned_this_silence, self._inspect_at_s = False, 0.0
            return None
        job = silence.with_polls_as_waits(job, (timeout_s or 60.0) / 2)
        verdict = explain_silence(job)
        expected = any(rank.phase_timeout_s is not None for rank in job.ranks.values())
        warn = silence.unusual and not expected and not self._warned_this_silence
        due = silence.seconds >= patience.limit_s(job, verdict, silence, timeout_s)
        # Once past the timeout, look anyway: a rank that seems busy may be spinning inside MPI.
        overdue = (
            timeout_s and silence.seconds >= timeout_s and (verdict.waiting or self._mixed(verdict))
        )
        if warn and not verdict.waiting and patience.any_busy(verdict, silence):
            warn = False  # nobody is kept waiting, and there is work going on
        if not (warn or ((due or overdue) and silence.seconds >= self._inspect_at_s)):
            return None

        findings = self._inspect(job, verdict)
        if not silence.seconds:
            return None
        limit_s = patience.limit_s(findings.job, findings.verdict, silence, timeout_s)
        if silence.seconds >= limit_s:
            findings = self._condemn(findings)
            if not any(sample.at_debugger_prompt for sample in findings.samples.values()):
                return findings
            self._spool.condemned_mark.unlink(missing_ok=True)
            silence.restart()
            return None
        if due or overdue:
            self._inspect_at_s = min(silence.seconds + timeout_s / 2, limit_s)
        if warn:
            self._warn(findings, limit_s)
        return None

    def _mixed(self, verdict: Verdict) -> bool:
        """Some ranks are idle, so the busy ones might be waiting for them."""
        activities = map(self._silence.activity, verdict.culprits)
        return any(activity and not activity.busy for activity in activities)

    def _inspect(self, job: JobSnapshot, verdict: Verdict) -> Findings:
        """Sample the stacks, and diagnose again with what they show. May restart the silence."""
        activity = {rank: self._silence.activity(rank) for rank in job.ranks}
        busy = [rank for rank in verdict.culprits if (seen := activity[rank]) and seen.busy]
        samples = self._sample(job, {*busy, *verdict.culprits[:1], *verdict.waiting[:1]})
        if any(sample.at_debugger_prompt for sample in samples.values()):
            self._silence.restart()
        # Sampling takes time, in which the job may have come back to life.
        if latest := self._observer.look():
            self._silence.advance(latest, 0.0)
        else:
            self._silence.restart()
        job = corrected_by_stacks(job, samples)
        return Findings(job, explain_silence(job), self._silence.seconds, samples, activity)

    def _sample(self, job: JobSnapshot, natively: Container[int] = ()) -> dict[int, Sample]:
        def sample(rank: int) -> Sample:
            return sample_rank(self._observer.process(rank), _NATIVE_SAMPLES * (rank in natively))

        working = (r for r in job.ranks.values() if r.waits or not r.finalising)
        ranks = [rank.rank for rank in working if rank.alive and not rank.failure]
        with ThreadPoolExecutor(_SAMPLERS) as pool:
            return dict(zip(ranks, pool.map(sample, ranks), strict=True))

    def _condemn(self, findings: Findings) -> Findings:
        """From here on the job cannot succeed. Get the stacks that py-spy could not."""
        with contextlib.suppress(OSError):
            self._spool.condemned_mark.touch()

        def complete(rank: int) -> Sample:
            sample, process = findings.samples[rank], self._observer.process(rank)
            # A finalising Python has taken its signal handlers down, and would die of the signal.
            if sample.stack or findings.job.ranks[rank].finalising:
                return sample
            return with_dumped_stack(sample, process, self._spool.files(process.pid))

        with ThreadPoolExecutor(_SAMPLERS) as pool:
            samples = dict(zip(findings.samples, pool.map(complete, findings.samples), strict=True))
        return dataclasses.replace(findings, samples=samples)

    def _warn(self, findings: Findings, limit_s: float) -> None:
        self._warned_this_silence = True
        verdict = findings.verdict
        subject = (verdict.cause, verdict.culprits, findings.line if verdict.culprits else None)
        if subject not in self._warned_about and (verdict.culprits or verdict.waiting):
            self._warned_about.add(subject)
            outlook = f" The limit is {limit_s:g} s." if math.isfinite(limit_s) else ""
            _say(f"ddp: warning: {warning(findings)}{outlook}")

    def _report(self, findings: Findings) -> None:
        settings = self._observer.settings
        killed = host_facts.out_of_memory_kills() > self._kills_before
        findings = dataclasses.replace(findings, out_of_memory=killed)
        report, run_dir = build_report(findings, settings), Path(settings.run_dir)
        try:
            save_report(report, run_dir, settings.share_evidence)
            footer = f"Full report: ddp report {shlex.quote(str(run_dir))}"
        except OSError as error:
            footer = f"The report could not be saved in {run_dir}: {error.strerror}."
        _say(f"\n{render(report)}\n\nThe job was ended. {footer}")


def _say(text: str) -> None:
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(f"{text}\n".encode(errors="replace"))
