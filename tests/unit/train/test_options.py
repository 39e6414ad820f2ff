"""The trainer's command line."""

import pytest

from ddp import UsageError
from ddp.train.common.options import parse_options


@pytest.mark.parametrize(
    "arguments",
    [
        "--batch-size 0",
        "--epochs -1",
        "--steps many",
        "--accumulate 0",
        "--lr nan",
        "--lr 0",
        "--seed -1",
        "--hang-timeout -5",
        "--model vgg",
        "--precision fp16",
        "--inject stall:rank=2",
        "--inject melt:rank=0,step=1",
        "--batch 8",
    ],
)
def test_a_bad_option_is_named(arguments):
    with pytest.raises(UsageError, match=arguments.split()[0]):
        parse_options(arguments.split(), show_help=True)
