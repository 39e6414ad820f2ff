"""Runs the job that the first argument names, once the transport is chosen."""

import runpy
import sys

import ddp

ddp.init()
runpy.run_module(f"peers.{sys.argv.pop(1)}_job", run_name="__main__")
