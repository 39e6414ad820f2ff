"""The subcommands of `ddp` that need more than the watchdog. Its `commands.main` loads them."""
