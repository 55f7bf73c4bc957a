"""A model's way into MaxText's trainer and back. Only `run` imports MaxText."""
