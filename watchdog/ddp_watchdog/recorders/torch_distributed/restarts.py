"""Keeps the ranks that torchrun starts again from reading the addresses of those before them.

torchrun lends its own store to the ranks, and leaves in it what each attempt wrote. A rank that
comes early then connects to a peer that is gone.
"""

import functools
import os
import sys
from types import ModuleType
from typing import Any

_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


def on_import(module: ModuleType) -> None:
    """For the module of torchrun's agent. Each attempt then gets a store of its own."""
    original = module.launch_agent

    @functools.wraps(original)
    def launch_agent(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.max_restarts:
            os.environ.setdefault(_OWN_STORE, "1")
        return original(config, *args, **kwargs)

    module.launch_agent = launch_agent  # type: ignore[attr-defined]


def separate_attempts() -> None:
    """For a rank. The static rendezvous ignores that variable, so its attempts get a key prefix.

    Only there do all hosts count the same number of restarts.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    lent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if attempt != "0" and lent and os.environ.get(_OWN_STORE) == "1":
        rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
        original = rendezvous._create_c10d_store

        @functools.wraps(original)
        def create_store(*args: Any, **kwargs: Any) -> Any:
            prefixed = sys.modules["torch.distributed"].PrefixStore
            return prefixed(f"attempt_{attempt}", original(*args, **kwargs))

        rendezvous._create_c10d_store = create_store
