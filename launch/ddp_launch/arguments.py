"""Pieces of command lines that several commands share."""

from collections.abc import Callable
from typing import Any

from ddp_watchdog.launch.arguments import add_watch_options
from ddp_watchdog.launch.settings import DATA_PATHS, TRANSPORTS, Settings, resolve_settings
from ddp_watchdog.model.gpu_kinds import DEVICE_TYPES


def add_job_options(add: Callable[..., object]) -> None:
    """Add the flags that stand for DDP_* variables."""
    add_watch_options(add)
    add("--transport", choices=TRANSPORTS, help="ib is InfiniBand or RoCE (DDP_TRANSPORT, or auto)")
    add("--iface", metavar="NAME|CIDR", help="the interface, port or subnet to use (DDP_IFACE)")
    add(
        "--no-shm",
        action="store_true",
        help="no shared window; with --transport, no shared memory at all (DDP_NO_SHM)",
    )
    add(
        "--data-path",
        choices=DATA_PATHS,
        help="what carries the tensors; auto takes NCCL for GPUs (DDP_DATA_PATH, or auto)",
    )


def settings_from(options: Any) -> Settings:
    """Resolve the settings from the flags that `add_job_options` added."""
    return resolve_settings(
        run_dir=options.run_dir,
        hang_timeout_s=options.hang_timeout,
        no_shm=options.no_shm,
        transport=options.transport,
        iface=options.iface,
        data_path=options.data_path,
    )


def add_device_option(add: Callable[..., object]) -> None:
    add(
        "--device",
        choices=["auto", "cpu", *DEVICE_TYPES],
        help="auto takes a GPU if there is one (auto)",
    )
