"""Turns evidence into a verdict and a deadline. Nothing here reads a clock or a file."""
