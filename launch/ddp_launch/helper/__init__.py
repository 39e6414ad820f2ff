"""What `ddp run` adds to the helper on each host, so that a failed job can go on."""
