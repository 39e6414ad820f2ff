"""Whom a rank names as its tracer. tests/cluster/test_yama.py tries it on a kernel with Yama."""

import pytest

from ddp_watchdog.rank import tracing
from ddp_watchdog.rank.watchdog import Watchdog


@pytest.mark.parametrize(("scope", "matters"), [(None, 0), ("0", 0), ("1", 1), ("2", 0)])
def test_a_rank_chooses_only_where_yama_lets_it(tmp_path, monkeypatch, scope, matters):
    monkeypatch.setattr(tracing, "_SCOPE", tmp_path / "scope")
    if scope:
        (tmp_path / "scope").write_text(f"{scope}\n")
    assert tracing.is_up_to_the_process() == matters


def test_it_names_each_new_monitor_until_mpi_has_made_its_own_choice(monkeypatch):
    named, watchdog = [], object.__new__(Watchdog)
    watchdog._tracer = 0
    monkeypatch.setattr(tracing, "permit", named.append)
    for monitor in (0, 70, 70, 0, 81):
        watchdog._permit_tracing(monitor)
    monkeypatch.setattr(tracing, "has_mpi_started", lambda: True)
    watchdog._permit_tracing(92)
    assert named == [70, 81]
