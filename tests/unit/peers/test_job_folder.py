"""The mailbox on a file system."""

from ddp_watchdog.model.route import Choice
from ddp_watchdog.peers.job_folder import JobFolder


def test_a_record_is_private_and_reads_back(tmp_path):
    one, other = JobFolder(tmp_path / "live/job"), JobFolder(tmp_path / "live/job")
    assert one.write("hosts", "n1", Choice("tcp", "eth0"))
    assert (other.names(""), other.names("hosts")) == (["hosts"], ["n1"])
    assert other.read("hosts", "n1", Choice) == Choice("tcp", "eth0")
    assert one.path.stat().st_mode & 0o077 == 0
    other.remove()
    assert list(tmp_path.iterdir()) == []


def test_only_the_first_claim_wins(tmp_path):
    assert [JobFolder(tmp_path).claim("claims", "verdict", n) for n in (1, 2)] == [True, False]
    assert JobFolder(tmp_path).read("claims", "verdict", int) == 1


def test_a_broken_folder_gives_nothing_and_raises_nothing(tmp_path):
    (tmp_path / "file").write_text("in the way")
    folder = JobFolder(tmp_path / "file/job")
    assert (folder.write("a", "b", 1), folder.claim("a", "b")) == (False, None)
    assert (folder.names("a"), folder.read("a", "b", int)) == ([], None)
    assert JobFolder(tmp_path).read("", "file", int) is None
