"""A training run: its preparation, its loop, and resuming it."""
