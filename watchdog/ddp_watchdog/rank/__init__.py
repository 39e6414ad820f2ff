"""What runs inside a watched process."""
