"""Kernels that add one visit of a ring to float32 totals, touching only the rows that have work."""
