"""The folder that `ddp watch` puts on a job's PYTHONPATH. It must hold no other module."""
