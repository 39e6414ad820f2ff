"""Journals the calls of torch.distributed on Gloo and NCCL."""
