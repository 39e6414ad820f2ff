"""Properties of the log readers, on inputs that seeded generators make."""

import random
import textwrap

import pytest
from log_cases import CASES, DUMPS

from ddp_watchdog.sources.logs import scanning
from made_up_logs import CLOSED, TIMED_OUT, gives_up, labelled, raised, size, torchrun_ends

LOGS = {name: case for name, case in CASES.items() if isinstance(case[0], str)}
# The lines of these have a launcher's label already, or would get a rank from one.
WITH_LABELS = ("label", "shutdown time")


def each_line(change):
    return lambda text, pick: "".join(f"{change(line, pick)}\n" for line in text.splitlines())


def wrapped(line, pick):
    """A terminal cuts a long line anywhere. Launchers' short lines stay whole."""
    is_long = len(line) > 150 and "CUDA error" not in line
    return (
        "\n".join(textwrap.wrap(line, pick.randrange(60, 140), drop_whitespace=False))
        if is_long
        else line
    )


FORMS = {
    "colours": each_line(lambda line, pick: f"\x1b[{pick.randrange(30, 38)};1m{line}\x1b[0m"),
    "windows": lambda text, pick: "\ufeff\n" + text.replace("\n", "\r\n"),
    "empty lines": lambda text, pick: text.replace("\n", "\n\n"),
    "a collector's time": each_line(
        lambda line, pick: f"2026-03-01T02:{pick.randrange(60)}Z {line}"
    ),
    "numbered lines": lambda text, pick: "".join(
        f"[{number}] {line}\n" for number, line in enumerate(["start", *text.splitlines()], 1784)
    ),
    "a quotation": each_line(lambda line, pick: f"> {line}"),
    "ray": each_line(lambda line, pick: f"(Worker pid=91, ip=10.0.0.7) {line}"),
    "tee": each_line(lambda line, pick: f"[default0]:{line}"),
    "a bar before the first line": lambda text, pick: f" 9%|#  | 9/99\r 10%|#  | 10/99{text}",
    "wrapped": each_line(wrapped),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_the_lines_changes_no_verdict(verdict_on, form):
    pick = random.Random(form)
    for name, (log, cause, culprits) in LOGS.items():
        if not any(word in name for word in WITH_LABELS):
            assert verdict_on(FORMS[form](log, pick)) == (cause, culprits), name


@pytest.mark.parametrize("seed", range(3))
def test_the_place_of_a_blocks_end_changes_no_verdict(verdict_on, monkeypatch, seed):
    pick = random.Random(seed)
    monkeypatch.setattr(scanning, "_BLOCK_BYTES", 700)
    monkeypatch.setattr("ddp_watchdog.sources.logs.files._START_BYTES", 16)
    for name, (log, cause, culprits) in LOGS.items():
        filler = "loading the data\n" * pick.randrange(300)
        assert verdict_on(filler * ("label" not in name) + log) == (cause, culprits), name


@pytest.mark.parametrize("seed", range(4))
def test_no_victim_is_blamed_however_the_lines_mix_or_get_lost(verdict_on, seed):
    pick = random.Random(seed)
    blamed = 0
    for _ in range(25):
        ranks = pick.randrange(2, 9)
        culprit, crashes = pick.randrange(ranks), pick.random() < 0.5
        outputs, codes = [], []
        for rank in range(ranks):
            if rank == culprit:
                text, code = (raised(rank), 1) if crashes else ("", -15)
            elif rank != (culprit + 1) % ranks and pick.random() < 0.15:
                text, code = "", -15  # torchrun ended it first
            elif crashes:
                text, code = raised(rank, CLOSED), 1
            else:
                text, code = pick.choice([(gives_up(rank), -6), (raised(rank, TIMED_OUT), 1)])
            outputs += [text.splitlines(keepends=True)] * bool(text)
            codes.append(code)
        log = size(ranks) * pick.randrange(2)
        while outputs:
            line = (lines := pick.choice(outputs)).pop(0)
            log += line.rstrip("\n") if pick.random() < 0.1 and len(outputs) > 1 else line
            outputs = [*filter(None, outputs)] if not lines else outputs
        log = f"{log}\n{torchrun_ends(codes)}"
        _, culprits = verdict_on(labelled("0: ", log) if pick.random() < 0.3 else log)
        assert culprits in ([culprit], [] if codes.count(-15) > 1 and not crashes else None), log
        blamed += len(culprits)
    assert blamed >= 10


def damaged(data, pick):
    data = bytearray(data)
    for _ in range(pick.randrange(1, 6)):
        at, other = (pick.randrange(len(data) + 1) for _ in range(2))
        insert = [pick.randbytes(3), b"9" * 30, b"\x1b[2J", data[other : other + 80], b""]
        data[at : at + pick.choice([0, 1, 40])] = pick.choice(insert)
    return bytes(data)


@pytest.mark.parametrize("seed", range(2))
def test_damaged_files_give_a_report_or_a_refusal_in_plain_text(ask, seed):
    pick = random.Random(seed)
    inputs = [{"job.out": log.encode()} for log, _, _ in LOGS.values()]
    for files in [*inputs, *[DUMPS["another call"][0]] * 10]:
        result = ask({name: damaged(data, pick) for name, data in files.items()})
        assert result.returncode in (0, 2)
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
        assert "Compare the stacks below" not in result.stdout
