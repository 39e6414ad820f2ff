"""How the monitors of a job's hosts consult each other, through the job's folder.

Each host keeps one file there. A host that suspects something posts a question, and the others
answer by rewriting their files with its id. An answer is thus known to be newer than the question,
however stale the file system's caches, and no clocks are compared.
"""

import hashlib
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from ddp_watchdog.collect.collector import Witness
from ddp_watchdog.model.host_evidence import Hearing, Request, Testimony
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.peers.status import FINAL, HOSTS, PUBLISH_EVERY_S, Statement

_QUESTIONS, _CLAIMS = "questions", "claims"
_END = "end"
_LISTEN_AFTER_S = 0.9  # of silence
_POLL_S = 0.05
_SAMPLING_S, _SAMPLING_S_PER_RANK = 10.0, 1.0
_REMEMBERED_QUESTIONS = 256


@dataclass(frozen=True)
class Question:
    id: str
    asker: int  # its lowest rank
    urgent: bool  # the asker has proof of a fault
    request: Request

    @property
    def precedence(self) -> tuple[bool, int]:
        return self.urgent, -self.asker


class Council:
    def __init__(self, folder: JobFolder, witness: Witness) -> None:
        self.folder, self._witness = folder, witness
        self._name = witness.observer.spool.path.name
        self._answered: deque[str] = deque(maxlen=_REMEMBERED_QUESTIONS)
        self._answer: Testimony | None = None
        self._published_at_s = self._listened_at_s = -PUBLISH_EVERY_S
        self._mute_since_s: dict[str, float] = {}
        self._lag_s: float | None = None
        self.ended = False  # another host has reported, and the job is to end
        self.answered_at_s = self.answered_urgently_at_s = -1e9

    @property
    def _beat_s(self) -> float:
        timeout_s = self._witness.observer.hang_timeout_s or 60.0
        return min(max(timeout_s / 4, 0.5), PUBLISH_EVERY_S)

    @property
    def patience_s(self) -> float:
        """A host that is alive answers a question within this time."""
        if self._lag_s is None:
            self._lag_s = self.folder.lag_s
        return 2 * self._beat_s + 4.0 + 2 * self._lag_s

    def attend(self, alert: bool = False) -> Question | None:
        """Keep our file fresh, and answer new questions. Returns the foremost of them."""
        witness = self._witness
        if not witness.silence.seconds:
            self._mute_since_s.clear()
        suspicious = alert or witness.silence.seconds >= _LISTEN_AFTER_S
        foremost = None
        if suspicious or witness.clock_s - self._listened_at_s >= self._beat_s:
            self._listened_at_s = witness.clock_s
            foremost = self._answer_questions()
        if foremost or witness.clock_s - self._published_at_s >= self._beat_s:
            self._publish()
        return foremost

    def _answer_questions(self) -> Question | None:
        names = self.folder.names(_QUESTIONS)
        self.ended |= _END in names
        unread = (name for name in names if name != _END and name not in self._answered)
        questions = [q for name in unread if (q := self.folder.read(_QUESTIONS, name, Question))]
        if not questions or self.ended:
            return None
        requests = [question.request for question in questions]
        self._witness.look()
        self._answer = self._witness.testify(
            Request(
                any(request.stacks for request in requests),
                tuple(rank for request in requests for rank in request.natively),
                any(request.condemned for request in requests),
            )
        )
        self._answered += [question.id for question in questions]
        foremost = max(questions, key=lambda question: question.precedence)
        self.answered_at_s = self._witness.clock_s
        if foremost.urgent:
            self.answered_urgently_at_s = self.answered_at_s
        return foremost

    def _publish(self) -> None:
        witness = self._witness
        self._published_at_s = witness.clock_s
        # An answer stays up until every asker has had time to read it.
        if self._answer and witness.clock_s - self.answered_at_s > self.patience_s:
            self._answer = None
        answers = list(self._answered) if self._answer else []
        statement = replace(Statement.of(witness), answer=self._answer, answers=tuple(answers))
        self.folder.write(HOSTS, self._name, statement)

    def hear(
        self, request: Request, urgent_s: float | None, interrupted: Callable[[], bool]
    ) -> Hearing | None:
        """Ask every host. With proof of a fault, give `urgent_s`: the time allowed for answers.

        Returns None if a host with precedence asks too, or once `interrupted`.
        """
        witness = self._witness
        lowest = min(witness.observer.identities)
        question = Question(uuid.uuid4().hex, lowest, urgent_s is not None, request)
        self._answered.append(question.id)
        posted = self.folder.write(_QUESTIONS, question.id, question)
        try:
            own = witness.testify(request)
            if not posted:
                return Hearing([own])
            return self._collect(question, own, urgent_s, interrupted)
        finally:
            self.folder.delete(_QUESTIONS, question.id)

    def _collect(
        self,
        question: Question,
        own: Testimony,
        urgent_s: float | None,
        interrupted: Callable[[], bool],
    ) -> Hearing | None:
        witness, asked_s = self._witness, self._witness.clock_s
        sampling_s = _SAMPLING_S + _SAMPLING_S_PER_RANK * len(own.job.ranks)
        patience_s = self.patience_s + sampling_s * question.request.stacks
        answers: dict[str, Testimony] = {}
        while True:
            pending = self._read_answers(question, answers)
            now_s = witness.clock_s
            for name in pending:
                self._mute_since_s.setdefault(name, asked_s)
            if urgent_s is None:
                # One that was already found mute is not given the time for sampling again.
                mute = {
                    name: last_words
                    for name, last_words in pending.items()
                    if asked_s - self._mute_since_s[name] >= self.patience_s
                    or now_s - self._mute_since_s[name] >= patience_s
                }
                if len(mute) == len(pending):
                    return Hearing([own, *answers.values()], self._lost(question, mute))
            elif not pending or now_s - asked_s >= urgent_s:
                # So short a silence tells only if other sentinels have outlived their ranks.
                scheduled = "SLURM_JOB_ID" in witness.observer.settings.variables
                telling = answers and not (scheduled or self._lag_s or question.request.stacks)
                lost = self._lost(question, pending) if pending and telling else []
                return Hearing([own, *answers.values()], lost)
            time.sleep(_POLL_S + (now_s - asked_s) / 20)
            if not witness.look() or interrupted():
                return None
            rival = self.attend(alert=True)
            if self.ended or (rival and rival.precedence > question.precedence):
                return None

    def _lost(self, question: Question, mute: dict[str, Testimony | None]) -> list[Testimony]:
        """None, unless our own question, read back, shows that the folder itself works."""
        works = self.folder.read(_QUESTIONS, question.id, Question) == question
        return [last_words for last_words in mute.values() if last_words and works]

    def _read_answers(
        self, question: Question, answers: dict[str, Testimony]
    ) -> dict[str, Testimony | None]:
        """Add to `answers`. Returns the hosts still to answer, with what they last published."""
        pending = {}
        for name in set(self.folder.names(FINAL)) - answers.keys() - {self._name}:
            if final := self.folder.read(FINAL, name, Testimony):
                answers[name] = final
        for name in set(self.folder.names(HOSTS)) - answers.keys() - {self._name}:
            statement = self.folder.read(HOSTS, name, Statement)
            if statement and statement.answer and question.id in statement.answers:
                answers[name] = statement.answer
            else:
                pending[name] = statement.outline if statement else None
        unheard_of = self._witness.observer.settings.route.hosts - 1 - len(answers) - len(pending)
        pending |= dict.fromkeys(f"host {number}" for number in range(unheard_of))
        for name in answers:
            self._mute_since_s.pop(name, None)
        return pending

    def claim(self, subject: object) -> bool:
        """Whether we are the one host to speak about this. Without a folder, every host is."""
        name = hashlib.blake2b(repr(subject).encode(), digest_size=8).hexdigest()
        return self.folder.claim(_CLAIMS, name) is not False

    def announce_end(self) -> None:
        self.folder.claim(_QUESTIONS, _END)

    def leave(self, last_words: Testimony) -> None:
        if self._witness.observer.spool.path.exists():
            file_last_words(self.folder, self._name, last_words)
            tidy_if_last(self.folder, last_words.route.hosts)
        elif self._name not in self.folder.names(FINAL):
            self.folder.remove()  # the last rank filed them and tidied up, and then we wrote again


def file_last_words(folder: JobFolder, name: str, testimony: Testimony) -> None:
    """They answer every later question. The first version stands."""
    if folder.names(""):  # or the folder has been removed already
        folder.claim(FINAL, name, replace(testimony, final=True))


def final_testimonies(folder: JobFolder, hosts: int) -> list[Testimony]:
    """Every host's last words, or none while some host still runs."""
    names = folder.names(FINAL)
    read = (folder.read(FINAL, name, Testimony) for name in names if len(names) == hosts)
    return [testimony for testimony in read if testimony]


def tidy_if_last(folder: JobFolder, hosts: int) -> None:
    """While any host may yet wake, the folder stays, to tell it that the job is over."""
    if hosts == 1 or len(folder.names(FINAL)) >= (hosts or len(folder.names(HOSTS))):
        folder.remove()
