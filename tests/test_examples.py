import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.heavy
def test_the_own_loop_learns_the_same_at_any_rank_count(start):
    alone, together = (
        [float(loss) for loss in re.findall(r"loss (\S+)", job.succeed().output)]
        for job in [start([EXAMPLES / "own_loop.py"], ranks) for ranks in (0, 2)]
    )
    assert together == pytest.approx(alone, abs=2e-4)
    assert alone[-1] < alone[0] / 4
