"""Measures a cluster, for `ddp bench`. The benchmarks against peers build on it."""
