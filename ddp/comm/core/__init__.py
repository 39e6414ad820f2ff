"""Groups of ranks, and the argument check that begins each collective. It needs no torch."""
