"""The trainer: `python -m ddp.train`."""
