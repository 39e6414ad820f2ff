"""How the monitors of a job's hosts ask each other for evidence, through a mailbox.

Each host keeps one record there. A host that suspects something posts a question, and the others
answer by rewriting their records with its id. An answer is thus known to be newer than the
question, however stale a file system's caches are, and no clocks are compared.
"""

import functools
import hashlib
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from ddp_watchdog.model.host_evidence import EvidenceRequest, HostEvidence, JobEvidence
from ddp_watchdog.peers.mailbox import Mailbox
from ddp_watchdog.peers.status import FINAL, HOSTS, PUBLISH_EVERY_S, HostStatus
from ddp_watchdog.sources.collector import HostCollector
from ddp_watchdog.system.fence import is_fenced_off
from ddp_watchdog.system.files import GuardedIO

_QUESTIONS, _CLAIMS, _LEFT = "questions", "claims", "left"
_END = "end"
_LISTEN_AFTER_S = 0.9  # of silence
_POLL_S = 0.05
_SAMPLING_S, _SAMPLING_S_PER_RANK = 10.0, 1.0
_REMEMBERED_QUESTIONS = 256


@dataclass(frozen=True)
class Question:
    """One host's request for fresh evidence from all the others."""

    id: str
    asker: int  # its lowest rank
    urgent: bool  # the asker has proof of a fault
    request: EvidenceRequest

    @property
    def precedence(self) -> tuple[bool, int]:
        return self.urgent, -self.asker


class EvidenceExchange:
    """This host's side of the exchange: it answers questions, and asks its own."""

    def __init__(self, mailbox: Mailbox, collector: HostCollector) -> None:
        self.mailbox, self._collector = mailbox, collector
        self._name = collector.source.name
        self._answered: deque[str] = deque(maxlen=_REMEMBERED_QUESTIONS)
        self._answer: HostEvidence | None = None
        self._published_at_s = self._listened_at_s = -PUBLISH_EVERY_S
        self._mute: dict[str, HostStatus | None] = {}
        self._files = GuardedIO()
        self.ended = False  # another host has reported, and the job is to end
        self.answered_at_s = self.answered_urgently_at_s = -1e9

    @functools.cached_property
    def lag_s(self) -> float:
        return self.mailbox.lag_s

    @property
    def beat_s(self) -> float:
        """How often each host rewrites its record."""
        timeout_s = self._collector.source.settings.hang_timeout_s or 60.0
        return min(max(timeout_s / 4, 0.5), PUBLISH_EVERY_S)

    @property
    def deadline_s(self) -> float:
        """A host that is alive answers a question within this time."""
        return 2 * self.beat_s + 4.0 + 2 * self.lag_s

    def serve(self, alert: bool = False) -> Question | None:
        """Keep our record fresh, and answer new questions. Returns the most pressing one."""
        collector = self._collector
        if not collector.silence.seconds:
            self._mute = {}
        suspicious = alert or collector.silence.seconds >= _LISTEN_AFTER_S
        highest = None
        if suspicious or collector.clock_s - self._listened_at_s >= self.beat_s:
            self._listened_at_s = collector.clock_s
            highest = self._answer_questions()
        if highest or collector.clock_s - self._published_at_s >= self.beat_s:
            self._publish()
        return highest

    def _answer_questions(self) -> Question | None:
        names = self.mailbox.names(_QUESTIONS)
        self.ended |= _END in names
        unread = (name for name in names if name != _END and name not in self._answered)
        questions = [q for name in unread if (q := self.mailbox.read(_QUESTIONS, name, Question))]
        if not questions or self.ended:
            return None
        requests = [question.request for question in questions]
        self._collector.look()
        self._answer = self._collector.evidence(
            EvidenceRequest(
                any(request.stacks for request in requests),
                tuple(rank for request in requests for rank in request.natively),
                any(request.ending for request in requests),
                any(request.times_out for request in requests),
            )
        )
        self._answered += [question.id for question in questions]
        highest = max(questions, key=lambda question: question.precedence)
        self.answered_at_s = self._collector.clock_s
        if highest.urgent:
            self.answered_urgently_at_s = self.answered_at_s
        return highest

    def _publish(self) -> None:
        collector = self._collector
        self._published_at_s = collector.clock_s
        # An answer stays up until every asker has had time to read it.
        if self._answer and collector.clock_s - self.answered_at_s > self.deadline_s:
            self._answer = None
        answers = list(self._answered) if self._answer else []
        status = replace(HostStatus.of(collector), answer=self._answer, answers=tuple(answers))
        if not self.mailbox.write(HOSTS, self._name, status):
            self.ended |= bool(self._files.attempt(is_fenced_off))

    def ask(
        self, request: EvidenceRequest, urgent_s: float | None, interrupted: Callable[[], bool]
    ) -> JobEvidence | None:
        """Ask every host. With proof of a fault, give `urgent_s`: the time allowed for answers.

        Returns None if a host with precedence asks too, or once `interrupted`.
        """
        collector = self._collector
        lowest = collector.source.settings.rank
        question = Question(uuid.uuid4().hex, lowest, urgent_s is not None, request)
        self._answered.append(question.id)
        posted = self.mailbox.write(_QUESTIONS, question.id, question)
        try:
            own = collector.evidence(request)
            if not posted:
                return JobEvidence([own])
            return self._collect(question, own, urgent_s, interrupted)
        finally:
            self.mailbox.delete(_QUESTIONS, question.id)

    def _collect(
        self,
        question: Question,
        own: HostEvidence,
        urgent_s: float | None,
        interrupted: Callable[[], bool],
    ) -> JobEvidence | None:
        collector, asked_s = self._collector, self._collector.clock_s
        sampling_s = _SAMPLING_S + _SAMPLING_S_PER_RANK * len(own.job.ranks)
        deadline_s = self.deadline_s + sampling_s * question.request.stacks
        answers: dict[str, HostEvidence] = {}
        while True:
            pending = self._read_answers(question, answers)
            now_s = collector.clock_s
            if urgent_s is None:
                # A host that was found mute, and has written nothing since, is not waited for.
                if now_s - asked_s >= deadline_s or pending.items() <= self._mute.items():
                    self._mute = pending
                    return JobEvidence([own, *answers.values()], self._lost(question, pending))
            elif not pending or now_s - asked_s >= urgent_s:
                # So short a silence tells only if other sentinels have outlived their ranks.
                scheduled = "SLURM_JOB_ID" in collector.source.settings.variables
                telling = answers and not (scheduled or self.lag_s or question.request.stacks)
                lost = self._lost(question, pending) if pending and telling else []
                return JobEvidence([own, *answers.values()], lost)
            collector.clock.sleep(_POLL_S + (now_s - asked_s) / 20)
            if not collector.look() or interrupted():
                return None
            rival = self.serve(alert=True)
            if self.ended or (rival and rival.precedence > question.precedence):
                return None

    def _lost(self, question: Question, mute: dict[str, HostStatus | None]) -> list[HostEvidence]:
        """None, unless our own question, read back, shows that the mailbox itself works."""
        works = self.mailbox.read(_QUESTIONS, question.id, Question) == question
        return [status.outline for status in mute.values() if status and works]

    def _read_answers(
        self, question: Question, answers: dict[str, HostEvidence]
    ) -> dict[str, HostStatus | None]:
        """Add to `answers`. Returns the hosts still to answer, with what they last published."""
        pending = {}
        for name in set(self.mailbox.names(FINAL)) - answers.keys() - {self._name}:
            if final := self.mailbox.read(FINAL, name, HostEvidence):
                answers[name] = final
        for name in set(self.mailbox.names(HOSTS)) - answers.keys() - {self._name}:
            status = self.mailbox.read(HOSTS, name, HostStatus)
            if status and status.answer and question.id in status.answers:
                answers[name] = status.answer
            else:
                pending[name] = status
        unheard_of = self._collector.source.settings.route.hosts - 1 - len(answers) - len(pending)
        pending |= dict.fromkeys(f"host {number}" for number in range(unheard_of))
        return pending

    def claim(self, subject: object) -> bool:
        """Whether we are the one host to speak about this. Without a mailbox, every host is."""
        name = hashlib.blake2b(repr(subject).encode(), digest_size=8).hexdigest()
        return self.mailbox.claim(_CLAIMS, name) is not False

    def announce_end(self, to_print: str = "") -> None:
        """`to_print` is for the host of the launcher."""
        self.mailbox.claim(_QUESTIONS, _END, to_print)

    def await_end(self) -> str:
        """What the host that reported has left for us to print."""
        clock = self._collector.clock
        deadline = clock.monotonic() + self.deadline_s
        while _END not in self.mailbox.names(_QUESTIONS) and clock.monotonic() < deadline:
            clock.sleep(_POLL_S)
        return self.mailbox.read(_QUESTIONS, _END, str) or ""

    def leave(self, final: HostEvidence | None) -> None:
        """Without evidence if this host's last rank has already posted it."""
        if final:
            post_final_evidence(self.mailbox, self._name, final)
            leave_mailbox(self.mailbox, self._name, final.route.hosts)
        elif self._name not in self.mailbox.names(FINAL):
            self.mailbox.remove()  # that rank also tidied up, and then we wrote again


def post_final_evidence(mailbox: Mailbox, name: str, evidence: HostEvidence) -> None:
    """A host's final evidence answers every later question. The first version stands."""
    if mailbox.names(""):  # or the mailbox has been removed already
        mailbox.claim(FINAL, name, replace(evidence, final=True))


def final_evidence(mailbox: Mailbox, hosts: int) -> list[HostEvidence]:
    """Every host's final evidence, or none while some host still runs."""
    names = mailbox.names(FINAL)
    read = (mailbox.read(FINAL, name, HostEvidence) for name in names if len(names) == hosts)
    return [evidence for evidence in read if evidence]


def leave_mailbox(mailbox: Mailbox, name: str, hosts: int) -> None:
    """The last host to leave removes it. Until then it tells the others that the job is over.

    Final evidence is no sign of leaving: a host posts it, and may then wait for a report.
    """
    if hosts != 1 and mailbox.names(""):
        mailbox.claim(_LEFT, name)
    if hosts == 1 or len(mailbox.names(_LEFT)) >= (hosts or len(mailbox.names(HOSTS))):
        mailbox.remove()
