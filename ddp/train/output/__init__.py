"""What the trainer prints, and what it writes to the run folder."""
