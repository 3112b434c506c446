"""A training run: a directory of numbered checkpoints."""
