"""Saving a job's state while it trains, and taking it up again."""
