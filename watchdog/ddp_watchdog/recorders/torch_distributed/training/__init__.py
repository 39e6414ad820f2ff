"""Times a training loop, and writes digests of its replicas to the journal."""
