"""A host that was given up cannot put a file in place, wherever it was frozen."""

import socket
from pathlib import Path

import pytest

from ddp_launch.checkpoint_store import Store
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.system import files
from ddp_watchdog.system.fence import FENCE, marker_prefix


@pytest.fixture
def give_up(tmp_path, monkeypatch):
    monkeypatch.setenv(FENCE, prefix := marker_prefix(tmp_path, "run"))

    def fence_off():
        Path(prefix + socket.gethostname()).touch()
        files.remove_unfinished(tmp_path)

    return fence_off


@pytest.mark.parametrize("moment", ["before it writes", "after it has looked for the marker"])
def test_a_file_keeps_its_content(tmp_path, monkeypatch, give_up, moment):
    files.write_text(path := tmp_path / "report.json", "new")
    if moment == "before it writes":
        give_up()
    else:
        monkeypatch.setattr(files, "refuse_if_fenced_off", give_up)
    with pytest.raises(OSError):
        files.write_text(path, "late")
    assert path.read_text() == "new"


def test_no_checkpoint_and_no_record_appears(tmp_path, give_up):
    (partial := tmp_path / ".step.partial").mkdir()
    give_up()
    for act in (lambda store: store.commit(partial, {"step": 1}, {}), Store.clear_partial):
        with pytest.raises(OSError, match="given this host up"):
            act(Store(tmp_path))
    assert not JobFolder(tmp_path / "live").write("hosts", "late", 1)
    assert partial.exists() and not list(tmp_path.glob("[!.]*"))
