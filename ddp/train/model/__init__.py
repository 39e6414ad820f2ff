"""The models, how to call one on a batch, and how to score its outputs."""
