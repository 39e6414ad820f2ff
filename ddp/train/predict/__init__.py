"""`ddp predict`: a finished run's model, on new samples."""
