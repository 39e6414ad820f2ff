"""Each piece of advice about calls comes with its own evidence, and with no other."""

import re
import textwrap
from dataclasses import replace

import pytest

from call_scripts import job_from
from ddp_watchdog.diagnosis.causes import find_proved_fault
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.host_evidence import HostEvidence, JobEvidence
from ddp_watchdog.model.route import Route
from ddp_watchdog.report.explain.causes import explain

PIECES = {
    "rank": "Make every rank make it",
    "arguments": "Pass the same",
    "join": "model.join()",
    "agree": "decide together",
    "stop": "early stop",
    "signal": "signal",
    "module": "module",
}
# The program, the calls of rank 0 and of the other two, and the pieces. `@a` is the line `# a`.
CASES = {
    "a call under a rank's condition": (
        """
        for batch in loader:
            if rank == 0:
                save()  # a
            reduce(loss)  # b
        """,
        "allreduce@b barrier@a...",
        "allreduce@b allreduce@b...",
        {"rank"},
    ),
    "the same after the loop, in a function that returns on the other ranks": (
        """
        def save():
            if not is_main_process():
                return
            barrier()  # a
        for epoch in epochs:
            for batch in loader:
                reduce(loss)  # b
            save()
        """,
        "allreduce@b barrier@a...",
        "allreduce@b allreduce@b...",
        {"rank"},
    ),
    "the same in C": (
        """
        for (int i = 0; i < n; i++) {
          if (myid == 0)
          {
            MPI_Barrier(world); // a
          }
          MPI_Allreduce(); // b
        }
        """,
        "barrier@a...",
        "allreduce@b...",
        {"rank"},
    ),
    "a condition on the rank's own data": (
        """
        for batch in loader:
            reduce(loss)  # b
            if loss < best:
                save()  # a
        """,
        "allreduce@b barrier@a...",
        "allreduce@b allreduce@b...",
        {"agree"},
    ),
    "uneven batches before a reduction of another size": (
        """
        def total(metrics):
            if dist.is_initialized():
                reduce(metrics)  # a
        for batch in loader:
            model(batch).backward()  # b
        total(metrics)
        """,
        "allreduce@b:9 allreduce@a:1...",
        "allreduce@b:9 allreduce@b:9...",
        {"join"},
    ),
    "uneven batches before a call whose argument depends on the rank": (
        """
        for batch in loader:
            model(batch).backward()  # b
        if reduce(8 if rank == 0 else 10):  # a
            print("done")
        """,
        "allreduce@b:9 allreduce@a:1...",
        "allreduce@b:9 allreduce@b:9...",
        {"join"},
    ),
    "uneven batches before the end": (
        """
        if __name__ == "__main__":
            for batch in loader:
                model(batch).backward()  # b
        """,
        "allreduce@b end",
        "allreduce@b allreduce@b...",
        {"join"},
    ),
    "an early stop": (
        """
        for step in range(100):
            reduce(loss)  # b
            if loss < 0.1:
                break
        """,
        "allreduce@b end",
        "allreduce@b allreduce@b...",
        {"stop"},
    ),
    "a skipped backward": (
        """
        for batch in loader:
            loss = model(batch)  # a
            if loss.isnan():
                continue
            loss.backward()  # b
        """,
        "bcast@a allreduce@b bcast@a bcast@a...",
        "bcast@a allreduce@b bcast@a allreduce@b...",
        {"agree"},
    ),
    "a signal handler": (
        """
        def leave(number, frame):
            reduce(state)  # a
        signal.signal(signal.SIGUSR1, leave)
        for batch in loader:
            reduce(loss)  # b
        """,
        "allreduce@b:1 allreduce@a:7...",
        "allreduce@b:1 allreduce@b:1...",
        {"signal"},
    ),
    "a flag that a signal sets": (
        """
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        for batch in loader:
            if stopping.is_set():
                save()  # a
            reduce(loss)  # b
        """,
        "allreduce@b barrier@a...",
        "allreduce@b allreduce@b...",
        {"signal"},
    ),
    "a skipped layer": (
        """
        def forward(self, x):
            if rank != 0:
                x = self.extra(x)  # b
            return self.head(x)  # a
        """,
        "allgather@a:10...",
        "allgather@b:64...",
        {"module"},
    ),
    "a gradient that some ranks lack": (
        """
        for parameter in parameters:
            if parameter.grad is not None:
                reduce(parameter.grad)  # a
        """,
        "allreduce@a:4...",
        "allreduce@a:16...",
        {"module"},
    ),
    "one line with other counts": (
        """
        for batch in loader:
            reduce(values)  # a
        """,
        "allreduce@a:4 allreduce@a:3...",
        "allreduce@a:4 allreduce@a:4...",
        {"arguments"},
    ),
    "two branches of one call with other counts": (
        """
        if rank == 0:
            broadcast(values)  # a
        else:
            broadcast(room)  # b
        """,
        "bcast@a:4...",
        "bcast@b:5...",
        {"arguments"},
    ),
    "no evidence": (
        """
        reduce(first)  # a
        reduce(second)  # b
        """,
        "allreduce@a:4...",
        "allreduce@b:5...",
        set(),
    ),
}


def with_functions(call, lines):
    """As the recorder would have named the function of each line."""
    line, function = call.site.line, "<module>"
    outermost = next(text for text in reversed(lines[:line]) if not text.startswith(" "))
    if found := re.match(r"def (\w+)", outermost):
        function = found[1]
    return call._replace(site=Frame(call.site.file, line, function))


@pytest.mark.parametrize("name", CASES)
def test_advice_is_given_only_on_its_evidence(tmp_path, name):
    source, odd, usual, expected = CASES[name]
    (file := tmp_path / "job.py").write_text(source := textwrap.dedent(source).lstrip())
    lines = source.splitlines()
    marks = {text[-1]: str(n) for n, text in enumerate(lines, 1) if text.endswith((" a", " b"))}
    scripts = (re.sub(r"(?<=@)\w", lambda m: marks[m[0]], text) for text in (odd, usual, usual))
    job = job_from(*scripts, file=str(file))
    for number, rank in job.ranks.items():
        recent, waits = ([with_functions(c, lines) for c in cs] for cs in (rank.recent, rank.waits))
        job.ranks[number] = replace(rank, recent=tuple(recent), waits=tuple(waits))
    evidence = JobEvidence([HostEvidence("", job, route=Route(library="Gloo"))])

    advice = " ".join(explain(Conclusion(job, find_proved_fault(job), evidence=evidence)).advice)
    assert {piece for piece, words in PIECES.items() if words in advice} == expected, advice
