"""On PYTHONPATH, this halves torch's start: most programs import its compiler only to turn it off.

Each entry point also has a test that runs without it.
"""

import gc
import sys
import types

compiler = sys.modules["torch._dynamo"] = types.ModuleType("torch._dynamo")
compiler.disable = lambda function=None, *_, **__: function or (lambda function: function)
compiler.graph_break = lambda: None
compiler.trace_rules = types.SimpleNamespace(clear_lru_cache=lambda: None)
compiler.utils = types.SimpleNamespace(get_optimize_ddp_mode=lambda: "no_optimization")
compiler.config = types.SimpleNamespace(_get_optimize_ddp_mode=lambda: "no_optimization")
gc.set_threshold(50_000)  # importing torch makes that many lasting objects, again and again
