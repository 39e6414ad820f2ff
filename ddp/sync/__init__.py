"""Keeps replicas of a model equal: gradient averaging and the sharded optimizer."""
