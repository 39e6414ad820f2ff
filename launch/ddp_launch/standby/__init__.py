"""What runs inside the ranks of a job that has a standby, before their program does."""
