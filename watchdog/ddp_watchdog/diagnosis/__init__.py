"""Evidence in, verdict and deadline out. Nothing here reads a clock or a file."""
