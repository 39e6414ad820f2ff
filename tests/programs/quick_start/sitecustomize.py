"""On PYTHONPATH, this halves torch's start: optimizers import its compiler only to turn it off."""

import sys
import types

compiler = sys.modules["torch._dynamo"] = types.ModuleType("torch._dynamo")
compiler.disable = lambda function, *_, **__: function
compiler.graph_break = lambda: None
