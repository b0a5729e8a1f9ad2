"""The ready-made run, which replies with no training."""
