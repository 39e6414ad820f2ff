"""Leaving libfabric out must not undo what a user or a site has chosen."""

import pytest

from ddp_launch.transport.vendors import without_libfabric


@pytest.mark.parametrize(
    ("sites", "own", "left_out"),
    [
        ("# btl = tcp\nbtl_base_verbose = 0", {}, True),
        ("btl = ^uct,openib", {}, False),
        ("", {"OMPI_MCA_pml": "cm"}, False),
    ],
)
def test_it_is_left_out_only_where_nobody_has_chosen(tmp_path, monkeypatch, sites, own, left_out):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "openmpi-mca-params.conf").write_text(sites)
    assert bool(without_libfabric({"OPAL_SYSCONFDIR": str(tmp_path)} | own)) == left_out
