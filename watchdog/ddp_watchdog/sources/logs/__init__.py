"""Evidence from what a job leaves behind when nothing watches it: logs and dumps."""
