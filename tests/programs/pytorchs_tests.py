"""Runs the distributed tests in the torch wheel on our backend: `pytorchs_tests.py [NAME ...]`.

They share this job of three ranks, and each gets a new default group. Those that were written for
GPUs, as most of DistributedDataParallel's were, run on the CPU.
"""

import gc
import importlib
import json
import os
import re
import sys
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import ddp

WORLD = ddp.init()
_ONLY_ON_GLOO = ["monitored_barrier"]
_FOR_MORE_RANKS = ["hierarchical", "new_subgroups"]
_FOR_REAL_GPUS = [
    *("SyncBatchNorm", "sync_bn", "ddp_inference", "average_parameters", "mixed_backend"),
    *("optim_in_backward", "hook_with_optimizer", "native_mixed_precision", "logging_data_gpu"),
    *("ddp_device$", "shared_grad_acc", "uneven_inputs$", "test_DistributedDataParallel$"),
    *("non_default_stream", "high_priority_stream", "compile_static_graph", "zero_output_features"),
]
_FOR_A_PROCESS_OF_THEIR_OWN = ["hook_pickling", "has_finalized", "model_diff_shape"]
LEFT_OUT = re.compile(
    "|".join(_ONLY_ON_GLOO + _FOR_MORE_RANKS + _FOR_REAL_GPUS + _FOR_A_PROCESS_OF_THEIR_OWN)
)


def cpu_for(value):
    """An integer stands for a GPU too."""
    names_gpu = isinstance(value, str | torch.device) and "cuda" in str(value)
    return "cpu" if names_gpu or type(value) is int else value


class WithoutGpus(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": cpu_for(kwargs["device"])}
        if function is torch.Tensor.cuda:
            return args[0]
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            place = int(function is torch.Tensor.to)
            args = [cpu_for(value) if at == place else value for at, value in enumerate(args)]
        return function(*args, **kwargs or {})


def pretend_to_have_gpus():
    helpers = importlib.import_module("torch.testing._internal.common_distributed")
    helpers.skip_if_no_gpu = lambda test: test
    helpers.skip_if_lt_x_gpu = lambda *_, **__: helpers.skip_if_no_gpu
    helpers.init_multigpu_helper = lambda ranks, _: [[rank] for rank in range(ranks)]
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_, **__: None
    wrapper = torch.nn.parallel.DistributedDataParallel
    construct = wrapper.__init__

    def without_devices(self, module, *args, device_ids=None, output_device=None, **kwargs):
        construct(self, module, None, None, *args[2:], **kwargs)

    wrapper.__init__ = without_devices
    return {skip.exit_code for skip in helpers.TEST_SKIPS.values()}


class Migrated:
    """torch.distributed as the tests see it: with the one line changed that a user changes."""

    init_process_group = staticmethod(ddp.torch_backend.init_process_group)

    def __getattr__(self, name):
        return getattr(dist, name)


def load_tests():
    """As they are for Gloo, which decides what is skipped and what is expected."""
    os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": str(WORLD.size), "TEMP_DIR": os.getcwd()}
    os.environ["INIT_METHOD"] = f"file://{os.getcwd()}/unused"
    module = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    module.dist = Migrated()

    class Tests(module.TestDistBackend, module.DistributedTest._DistTestBase):
        rank, file_name = WORLD.rank, "unused"

        def _barrier(self, *_, **__):
            WORLD.barrier()  # theirs sleeps, and polls files

    return module, Tests


def outcome_of(test, codes_of_skips):
    try:
        with torch.enable_grad(), WithoutGpus():
            test()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as leaving:
        return "skipped" if leaving.code in codes_of_skips else traceback.format_exc()
    except Exception:
        return traceback.format_exc()
    return "passed"


def main():
    codes_of_skips, (suite, tests), outcomes = pretend_to_have_gpus(), load_tests(), {}
    names = sys.argv[1:] or [n for n in dir(tests) if n[:5] == "test_" and not LEFT_OUT.search(n)]
    Path("test_dir").mkdir(exist_ok=True)
    variables = dict(os.environ)
    gc.freeze()
    for name in names:
        ddp.torch_backend.init_process_group("gloo", timeout=timedelta(minutes=5))
        torch.manual_seed(0)
        started = time.monotonic()
        suite.BACKEND = dist.get_backend() if name == "test_get_backend" else "gloo"
        outcomes[name] = outcome_of(getattr(tests(name), name), codes_of_skips)
        Path(f"outcomes-{WORLD.rank}.json").write_text(json.dumps(outcomes))
        if WORLD.rank == 0:
            print(f"{time.monotonic() - started:.2f} s {name}: {outcomes[name]}", flush=True)
        WORLD.barrier("between tests")
        if dist.is_initialized():
            dist.destroy_process_group()
        os.environ.clear()
        os.environ.update(variables)


if __name__ == "__main__":
    main()
