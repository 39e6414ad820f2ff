"""The tutorial's own files and commands, and the output that it promises."""

import re
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.mark.repeat
@pytest.mark.slow
def test_the_tutorial_does_what_it_says(start, tmp_path):
    output, commands = "", 0
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text(), re.S | re.M):
        if kind == "python":
            (tmp_path / text.split()[1]).write_text(text)
        elif kind == "sh":
            job = start(["-ec", text], ranks=0, program="/bin/sh", env={"DDP_RUN_DIR": None})
            output, commands = job.succeed().output.replace(f"{tmp_path}/", ""), commands + 1
        else:
            for line in text.splitlines():
                assert " ".join(line.removesuffix("...").split()) in " ".join(output.split())
    assert commands == 5
