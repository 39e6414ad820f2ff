"""Plain values and errors, which every other folder shares."""
