"""Splits data between ranks."""
