"""Notices replicas that drift apart, under our wrapper, PyTorch's and the Horovod layer."""
