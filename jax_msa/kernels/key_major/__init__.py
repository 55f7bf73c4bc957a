"""Kernels that hold a window of keys, and stream past it the queries that selected it.

They take 16-bit floats, head sizes of 64 to 256, windows of 64 or 128 keys and groups of up to 32
query heads. `tiles` says which tiles each gets from a GPU's shared memory.
"""
