"""Diagnoses a running job that keeps no journal, by looking at it from outside."""
