"""The buffers that hold gradients, and the ways to average one over the ranks."""
