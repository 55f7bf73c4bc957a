"""Kernels that score blocks with the index branch and keep the best."""
