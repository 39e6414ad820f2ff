"""What a reader sees of what a rank writes."""

import random

import pytest

from ddp_watchdog.journal.folder import JournalFolder
from ddp_watchdog.journal.reader import JournalReader
from ddp_watchdog.journal.writer import Journal, Role, describe
from ddp_watchdog.model.evidence import (
    Kind,
)


@pytest.fixture
def files(tmp_path):
    return JournalFolder(tmp_path).files(1)


def test_a_helpers_call_is_a_wait_only_once_it_is_joined(files):
    journal, reader = Journal(files, 2), JournalReader(files)
    channel = journal.open_channel("model 1")
    channel.enter()
    description = describe(Kind.CHECKED, "allreduce", 64, label="bücket", step=5)
    journal.thread_log(Role.BACKGROUND).begin(description, channel.index, 1)
    waits = [reader.read().facts["waits"]]
    journal.join(lambda: waits.append(reader.read().facts["waits"]))
    assert waits[0] == ()
    assert [call[:6] for call in waits[1]] == [("allreduce", 1, "bücket", 5, "model 1", 64)]


def test_a_damaged_journal_is_not_believed(files, tmp_path):
    journal, damaged = Journal(files, 2), JournalFolder(tmp_path).files(2)
    journal.thread_log().begin(
        describe(Kind.CHECKED, "barrier"), journal.open_channel("world").index, 1
    )
    content = files.journal.read_bytes()
    record_end = content.index(b"barrier") + 131
    torn = content[:record_end] + bytes(8) + content[record_end + 8 :]
    noise = content[:192] + random.Random(0).randbytes(len(content) - 192)
    for variant in (content[:5000], torn, noise, bytes(len(content)), b""):
        damaged.journal.write_bytes(variant)
        assert JournalReader(damaged).read() is None


def test_a_journal_is_still_read_after_its_folder_has_been_removed(tmp_path):
    (folder := JournalFolder(tmp_path / "job")).path.mkdir()
    journal, reader = Journal(folder.files(1), 2), JournalReader(folder.files(1))
    assert not reader.read().facts["finalising"]
    journal.open_channel("made since the last look", [0])
    journal.mark_finalising()
    folder.remove()
    assert reader.read().facts["finalising"]
