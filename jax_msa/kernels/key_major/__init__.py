"""Kernels that hold a window of keys, and stream past it the queries that selected it."""
