"""The loop that watches one job's ranks on one host."""

from dataclasses import replace
from pathlib import Path

from ddp_watchdog.collect.collector import Witness
from ddp_watchdog.collect.journal_source import Observer
from ddp_watchdog.diagnosis.causes import SAME_MOMENT_S, find_proved_fault
from ddp_watchdog.diagnosis.silence import timeout_in_force
from ddp_watchdog.diagnosis.stragglers import Stragglers
from ddp_watchdog.journal.folder import Spool
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.findings import Findings
from ddp_watchdog.model.host_evidence import Hearing, Request
from ddp_watchdog.model.verdict import Cause, Verdict
from ddp_watchdog.monitor.announcing import announce, say
from ddp_watchdog.monitor.end_policy import (
    GRACE_S,
    Proof,
    SilenceJudge,
    is_hurried,
    is_ripe,
    provable,
)
from ddp_watchdog.monitor.ending import end_job, end_launcher
from ddp_watchdog.peers.exchange import Council
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.peers.status import HOSTS, PUBLISH_EVERY_S, Statement

_TICK_S, _ALERT_TICK_S = 0.5, SAME_MOMENT_S / 3
_ALERT_FOR_S = 2.0  # after an answer, another question often follows
_URGENT_S = PUBLISH_EVERY_S + 1  # for other hosts to answer once a fault is proved
_DEFER_S = 2 * _URGENT_S  # for a host that has asked urgently to report
_STAGGER_S = 1.5  # so that one host asks, not all
_LONGEST_GAP_S = 30.0


class Monitor:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._observer = Observer(spool, monitors=True)
        self._witness = Witness(self._observer)
        self._stragglers = Stragglers()
        self._proof = Proof()
        self._judge = SilenceJudge(self._hear, self._warn)
        self._folder: JobFolder | None = None
        self._council: Council | None = None  # if the job has other hosts
        self._publish_at_s = PUBLISH_EVERY_S
        self._consult_at_s: float | None = None  # the length of silence at which to ask them
        self._warned_about: set[object] = set()

    def run(self) -> None:
        """Return once the job has ended, by itself or by our hand."""
        findings = self._watch()
        for sentence in self._stragglers.summary():
            say(f"ddp: {sentence}")
        failed = findings or (self._council and self._council.ended)
        try:
            if findings:
                announce(findings, self._observer.settings, self._council)
            self._leave_folder()
        finally:  # a fault in the report must not leave the job hanging
            if failed:
                end_job(self._observer, findings.verdict.culprits if findings else ())
        self._spool.remove()
        if failed and self._council:
            end_launcher(self._observer)

    def _watch(self) -> Findings | None:
        witness = self._witness
        while witness.look():
            witness.note_silence()
            local = Hearing([witness.testify()])
            self._proof.update(provable(local))
            self._use_folder()
            if self._council and self._council.ended:
                return None
            if sentence := self._stragglers.observe(witness.job, witness.clock_s):
                say(f"ddp: warning: {sentence}")
            proved = self._proof.verdict
            findings = self._weigh_proof(local, proved) if proved else self._weigh_silence(local)
            if findings:
                return findings
            if not proved and not any(rank.alive for rank in local.job.ranks.values()):
                break
            asked = self._council and witness.clock_s - self._council.answered_at_s < _ALERT_FOR_S
            self._observer.wait_for_a_death(_ALERT_TICK_S if proved or asked else _TICK_S)
        return None

    def _use_folder(self) -> None:
        settings, witness = self._observer.settings, self._witness
        if not self._folder or self._folder.path != Path(settings.job_folder):
            if self._folder:  # MPI has started, and rank 0 had another run folder
                self._folder.remove()
            self._folder = JobFolder(Path(settings.job_folder), settings.share_evidence)
            self._council = None
        if settings.route.hosts != 1:
            self._council = self._council or Council(self._folder, witness)
            if self._council.attend(alert=bool(self._proof.verdict)):
                self._plan_to_consult(Hearing([witness.testify()]), _STAGGER_S)
        elif witness.clock_s >= self._publish_at_s:
            self._publish_at_s = witness.clock_s + PUBLISH_EVERY_S
            if self._folder.attempt(Path(settings.run_dir).is_dir):  # or nobody wants one
                self._folder.write(HOSTS, self._spool.path.name, Statement.of(witness))

    def _leave_folder(self) -> None:
        if self._council:
            self._council.leave(self._witness.testify())
        elif self._folder:
            self._folder.remove()

    def _hear(self, request: Request, urgent_s: float | None = None) -> Hearing | None:
        witness = self._witness
        if not self._council:
            return Hearing([witness.testify(request)])

        def interrupted() -> bool:
            over = not witness.silence.seconds or find_proved_fault(witness.job)
            return urgent_s is None and bool(over)

        return self._council.hear(request, urgent_s, interrupted)

    def _weigh_proof(self, local: Hearing, verdict: Verdict) -> Findings | None:
        job, age_s, council = provable(local), self._proof.age_s, self._council
        if not is_ripe(job, replace(verdict, settled=True) if council else verdict, age_s):
            return None
        if not council:
            return self._conclude(job, verdict)
        if self._witness.clock_s - council.answered_urgently_at_s < _DEFER_S:
            return None
        if not (hearing := self._hear(Request(), _URGENT_S)):
            return None
        if whole := find_proved_fault(provable(hearing)):
            job, verdict = provable(hearing), whole
        # Other hosts' ranks may yet change the majority, or be saving their work.
        open_ended = not verdict.settled or verdict.cause is Cause.CANCELLED
        if open_ended and not is_ripe(job, verdict, age_s):
            return None
        return self._conclude(job, verdict, hearing)

    def _conclude(
        self, job: JobSnapshot, verdict: Verdict, heard: Hearing | None = None
    ) -> Findings | None:
        if not (heard and is_hurried(job)):
            heard = self._hear(Request(stacks=not is_hurried(job), condemned=True), _URGENT_S)
        return Findings(job, verdict, hearing=heard) if heard else None

    def _weigh_silence(self, local: Hearing) -> Findings | None:
        silence = self._witness.silence
        if not silence.seconds:
            self._judge.reset()
            self._consult_at_s = None
            return None
        if not self._council:
            return self._judge.weigh(local, silence.unusual_after_s)
        if silence.seconds < self._time_to_consult_s(local):
            return None
        if not (hearing := self._hear(Request())):
            return None
        job = provable(hearing)
        if verdict := find_proved_fault(job):
            # A cancelled job is left to the hosts whose ranks were signalled.
            if verdict.cause is not Cause.CANCELLED and is_ripe(job, verdict, silence.seconds):
                return self._conclude(job, verdict, hearing)
        elif findings := self._judge.weigh(hearing, silence.unusual_after_s):
            return findings
        self._plan_to_consult(hearing)
        return None

    def _time_to_consult_s(self, local: Hearing) -> float:
        if self._consult_at_s is not None:
            return self._consult_at_s
        ranks = provable(local).ranks
        timeout_s = timeout_in_force(local.job, local.hang_timeout_s)
        waits = any(rank.waits or rank.finalising for rank in ranks.values())
        first_s = GRACE_S if waits else self._witness.silence.unusual_after_s
        return min(first_s, timeout_s or first_s) + (0 if 0 in ranks else _STAGGER_S)

    def _plan_to_consult(self, hearing: Hearing, slack_s: float = 0.0) -> None:
        """At ever longer gaps, and at each moment when something may fall due."""
        silence = self._witness.silence
        timeout_s = timeout_in_force(hearing.job, hearing.hang_timeout_s)
        marks = silence.unusual_after_s, timeout_s, self._judge.inspect_at_s
        gaps = [mark_s - hearing.silent_s for mark_s in marks if mark_s > hearing.silent_s]
        gap_s = min(silence.seconds, timeout_s / 2 or _LONGEST_GAP_S, _LONGEST_GAP_S, *gaps)
        self._consult_at_s = silence.seconds + gap_s + slack_s

    def _warn(self, subject: object, text: str) -> None:
        if subject not in self._warned_about:
            self._warned_about.add(subject)
            if not self._council or self._council.claim(subject):
                say(f"ddp: warning: {text}")
