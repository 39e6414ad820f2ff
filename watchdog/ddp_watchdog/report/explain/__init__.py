"""Puts a verdict into words: one summary line, the evidence, and what to try."""
