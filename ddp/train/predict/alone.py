"""`ddp predict` in one process, which needs no MPI."""

from contextlib import closing
from typing import Any

from ddp.train.predict.out_file import OutFile
from ddp.train.predict.part import Part, Request


def predict_alone(arguments: dict[str, Any]) -> int:
    request = Request(**arguments)
    part = Part(request)
    with closing(OutFile(request.out)) as out:
        out.add(part.predict())
        print(out.finish(part))
    return 0
