"""Attention for a few queries, spread over the GPU by giving each edge a thread block."""
