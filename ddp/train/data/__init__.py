"""Reads the trainer's data, and checks it before training."""
