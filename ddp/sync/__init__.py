"""Keeps replicas of a model equal: gradient averaging and the sharded optimizer."""

from ddp.session import start_as_an_import_would

start_as_an_import_would()  # unpickling a model imports these modules directly
