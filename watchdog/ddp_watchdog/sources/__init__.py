"""Gathers the evidence about this host's ranks."""
