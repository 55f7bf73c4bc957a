"""The host's side of the key-major kernels: plans, work lists and launches."""
