"""The checked operations on tensors: collectives, and messages between two ranks."""
