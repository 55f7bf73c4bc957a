"""Kernels that hold a tile of queries, and stream past it the keys that they have in common."""
