"""What a rank notes about the error that its main thread is handling."""

import importlib
import sys
import threading

import pytest

from ddp_watchdog.journal.records import read_record
from ddp_watchdog.journal.writer import Journal
from ddp_watchdog.model.evidence import Failure
from ddp_watchdog.rank.error_notes import ErrorNotes


@pytest.fixture
def look(tmp_path, monkeypatch):
    """A function that makes the rank check, and returns its note."""
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    monkeypatch.setattr(threading, "main_thread", threading.current_thread)
    monkeypatch.setattr(ErrorNotes, "_watch_exit_code", lambda self: None)
    notes = ErrorNotes(tmp_path / "noted", Journal(None, 1))

    def check(leaving=False):
        if leaving:
            notes.leave()
        else:
            notes.look()
        return read_record(tmp_path / "noted", Failure)

    return check


def test_an_error_that_takes_the_memory_of_the_last_is_noted_as_itself(look):
    error = KeyError("first")
    try:
        raise error
    except KeyError:
        assert look().message == "KeyError: 'first'"
    error.args, error.__traceback__ = ("second",), None
    try:
        raise error
    except KeyError:
        assert look().message == "KeyError: 'second'"
    assert look() is None


def test_an_error_keeps_its_first_time_when_the_rank_leaves(look):
    try:
        raise ValueError("bad sample")
    except ValueError:
        first, last = look(), look(leaving=True)
    assert (first.kind, last.kind, last.at) == ("handling", "leaving", first.at)
    assert look() == last  # a later check leaves it as it is


def test_an_error_that_an_import_catches_is_not_noted(look, tmp_path, monkeypatch):
    seen = []

    def path_hook(path):
        seen.append((sys.exc_info()[0], look()))
        raise ImportError

    monkeypatch.setattr(sys, "path_hooks", [path_hook, *sys.path_hooks])
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("no_such_module")
    assert seen == [(KeyError, None)]
