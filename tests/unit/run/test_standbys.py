"""Which programs get a standby, and what it may load."""

import importlib
import importlib.util
import os
import subprocess
import sys

import pytest

from ddp_launch.run.standby import can_stand_by, prelude
from ddp_launch.standby import libraries
from ddp_launch.standby.imports import Import, ImportLog


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (["python", __file__, "-c"], True),
        (["/a/python3.12", "-u", "-W", "error", "-m", "ddp.train"], True),
        (["sh", __file__], False),
        (["python", "-c", "1"], False),
        (["python", "-I", __file__], False),
        (["python", "absent.py"], False),
    ],
)
def test_only_python_with_a_file_or_module_gets_one(program, expected):
    assert can_stand_by(program) == expected


def test_a_python_that_cannot_be_held_back_does_not_run_the_program(tmp_path):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -E "$@"')
    python.chmod(0o755)
    for waits in (True, False):
        command = ["bash", "-c", f'{prelude(waits)}exec "$@"', "rank", python, "-c", "print(1)"]
        assert subprocess.check_output(command, text=True) == ("" if waits else "1\n")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a module into a folder of packages, as pip would from an index or from `origin`."""
    (packages := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(packages)
    names = []

    def install_one(name, source="", origin=None, changes=None):
        (file := packages / f"{name}.py").write_text(source)
        (info := packages / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "top_level.txt").write_text(name)
        if origin:
            (info / "direct_url.json").write_text(origin)
        names.append(name)
        return Import(name, str(file), changes or {})

    yield install_one
    for name in names:
        sys.modules.pop(name, None)


def test_only_what_came_from_an_index_is_a_library(install, tmp_path):
    imports = [
        library := install("a_library"),
        install("from_a_folder", origin='{"dir_info": {}}'),
        install("from_a_wheel", origin='{"archive_info": {}}'),
        install("the_program"),
        Import("copied_in", str(tmp_path / "site-packages/copied_in.py"), {}),
        Import("pytest", str(tmp_path / "pytest.py"), {}),  # which hides a library
        Import("os", os.__file__, {}),
    ]
    users = {"from_a_folder", "from_a_wheel", "the_program", "copied_in", "pytest"}
    assert libraries.divide(imports, "the_program.train") == ([library], users)


def test_each_library_sees_the_environment_that_the_live_rank_had(install, monkeypatch):
    monkeypatch.setattr(os, "environ", {"GIVEN": "1"})
    source = "import os; seen = dict(os.environ); os.environ.setdefault('OWN', __name__)"
    early, late = install("early", source), install("late", source, changes={"GIVEN": None})
    libraries.load([early._replace(changes={"SET": "2"}), late], (), lambda: False)
    assert sys.modules["early"].seen == {"GIVEN": "1", "SET": "2"}
    assert sys.modules["late"].seen == {"OWN": "early"}
    assert os.environ == {"GIVEN": "1", "OWN": "early"}


@pytest.mark.parametrize("wanted", ["plugin", "mpi4py.MPI"])
def test_a_library_gets_neither_the_users_code_nor_mpi(install, wanted):
    install("plugin", "raise AssertionError")
    asks = install("asks", "import importlib.util; importlib.util.find_spec('plugin')")
    takes = install("takes", f"try: import {wanted}\nexcept Exception: pass")
    with pytest.raises(libraries.UnsafeImportError) as caught:
        libraries.load([asks, takes], {"plugin"}, lambda: False)
    assert caught.value.package == "takes"


def test_the_modules_of_mpi4py_are_passed_over_without_starting_again(install):
    names = ("mpi4py", "mpi4py.util", "mpi4py.util.pkl5")
    of_mpi4py = [Import(name, importlib.util.find_spec(name).origin, {}) for name in names]
    libraries.load([*of_mpi4py, install("after_mpi4py")], (), bool)
    assert "after_mpi4py" in sys.modules


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("random", "random()"),
        pytest.param("numpy.random", "rand()", marks=pytest.mark.needs_torch),
        pytest.param("torch", "rand(1)", marks=pytest.mark.needs_torch),
    ],
)
def test_one_that_draws_random_numbers_as_it_loads_is_left_out(install, module, call):
    importlib.import_module(module)
    with pytest.raises(libraries.UnsafeImportError):
        libraries.load([install("draws", f"import {module}; {module}.{call}")], (), bool)


@pytest.mark.needs_torch
def test_one_that_was_loaded_under_another_default_dtype_is_left_out(install, monkeypatch):
    torch = importlib.import_module("torch")
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    monkeypatch.setenv("DDP_RESTART_COUNT", "0")
    log, before, after = ImportLog(), install("before"), install("after")
    importlib.import_module(before.name)
    monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.float64)
    importlib.import_module(after.name)
    assert libraries.divide(log._loaded(), "") == ([before], set())


def test_a_library_that_the_program_takes_from_elsewhere_is_left_to_it(install):
    libraries.load([install("twice")._replace(file="/other/site-packages/twice.py")], (), bool)
    assert "twice" not in sys.modules
