"""Finds the troubles of a job that runs on: slowness, silent errors and growing memory."""
