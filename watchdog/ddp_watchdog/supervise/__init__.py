"""Runs a launch command, and keeps a helper on each of its hosts."""
