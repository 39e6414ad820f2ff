"""Launches a job, supervises it, and restarts it."""
