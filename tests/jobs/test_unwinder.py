"""The stack of a compiled process, from each tool that a host may have."""

import shutil
import signal
import subprocess
import time

import pytest

from ddp_watchdog.model.frames import place_text, source_line, telling_frame
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.stacks import sample_rank
from launching import PROGRAMS


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    folder = tmp_path_factory.mktemp("build")
    (folder / "src").mkdir()
    shutil.copy(PROGRAMS / "blocked.cc", folder / "src")
    for command in ("c++ -g -O1 src/blocked.cc -o lines", "objcopy --strip-debug lines bare"):
        subprocess.run(command.split(), cwd=folder, check=True, timeout=120)
    return folder


@pytest.fixture
def blocked(programs):
    started = []

    def start(name):
        started.append(subprocess.Popen([programs / name], stdout=subprocess.PIPE, cwd="/"))
        started[-1].stdout.readline()
        return reaches(Process.of(started[-1].pid), "S")

    yield start
    for child in started:
        child.kill()
        child.communicate()


def reaches(process, state):
    deadline = time.monotonic() + 20
    while process.state() != state:
        assert time.monotonic() < deadline, process.state()
        time.sleep(0.01)
    return process


@pytest.fixture(params=["eu-stack", pytest.param("gdb", marks=pytest.mark.slow)])
def only_tool(request, programs, tmp_path, monkeypatch):
    if not (tool := shutil.which(request.param)):
        pytest.skip(f"needs {request.param}")
    (tmp_path / request.param).symlink_to(tool)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_the_line_is_the_programs_own_and_the_process_runs_on(only_tool, blocked):
    process = blocked("lines")
    sample = sample_rank(process)
    frame = telling_frame(sample.stack)
    assert place_text(frame) == "blocked.cc:12 in data::Loader::load", sample
    assert source_line(frame).endswith("// blocked")
    assert sample.stack[-1].function == "main"
    assert sample.native
    reaches(process, "S")


def test_without_debug_symbols_the_function_is_named_and_a_stop_is_kept(only_tool, blocked):
    process = blocked("bare")
    process.send(signal.SIGSTOP)
    stack = sample_rank(reaches(process, "T")).stack
    assert place_text(telling_frame(stack)) == "bare in data::Loader::load"
    reaches(process, "T")


def test_a_stripped_program_is_named_by_the_library_that_holds_its_code(programs, blocked):
    (programs / "start.c").write_text("int run(void); int main(void) { return run(); }")
    for command in (
        "c++ -O1 -shared -fPIC src/blocked.cc -o libloader.so -Wl,--defsym=run=main",
        f"c++ -s -x c start.c -o stripped -L. -lloader -Wl,-rpath,{programs}",
    ):
        subprocess.run(command.split(), cwd=programs, check=True, timeout=120)
    stack = sample_rank(blocked("stripped")).stack
    assert place_text(telling_frame(stack)) == "libloader.so in data::Loader::load"
    assert not any("libc." in frame.file for frame in stack)


def test_with_no_tool_the_note_names_both(blocked, monkeypatch, tmp_path):
    process = blocked("lines")
    monkeypatch.setenv("PATH", str(tmp_path))
    sample = sample_rank(process)
    assert not sample.stack
    assert sample.note == "neither eu-stack (of elfutils) nor gdb is installed"
    assert not process.catches(signal.SIGRTMIN + 7)
