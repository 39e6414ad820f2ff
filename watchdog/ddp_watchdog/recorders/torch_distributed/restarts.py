"""Keeps ranks that torchrun has restarted from reading the addresses of the previous attempt.

torchrun shares its own store with the ranks, and does not clear it between attempts. A restarted
rank that comes early would then connect to a peer that is gone.
"""

import functools
import os
import sys
from types import ModuleType
from typing import Any

_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


def on_import(module: ModuleType) -> None:
    """Patch the module of torchrun's agent, so that each attempt gets a store of its own."""
    original = module.launch_agent

    @functools.wraps(original)
    def launch_agent(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.max_restarts:
            os.environ.setdefault(_OWN_STORE, "1")
        return original(config, *args, **kwargs)

    module.launch_agent = launch_agent  # type: ignore[attr-defined]


def separate_attempts() -> None:
    """In a restarted rank, put the attempt's number before each key of the store.

    This is for the static rendezvous, which ignores `_OWN_STORE`. It is also the only rendezvous in
    which all hosts count the same number of restarts.
    """
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    is_shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if attempt != "0" and is_shared and os.environ.get(_OWN_STORE) == "1":
        rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
        original = rendezvous._create_c10d_store

        @functools.wraps(original)
        def create_store(*args: Any, **kwargs: Any) -> Any:
            prefixed = sys.modules["torch.distributed"].PrefixStore
            return prefixed(f"attempt_{attempt}", original(*args, **kwargs))

        rendezvous._create_c10d_store = create_store
