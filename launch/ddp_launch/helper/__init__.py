"""The process that `ddp run` and `ddp watch` keep on each host, for as long as they run."""
