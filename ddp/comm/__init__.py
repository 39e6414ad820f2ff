"""Checked collectives on tensors, and the shared-memory path."""
