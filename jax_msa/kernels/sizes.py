"""The constants on which the kernels and their callers must agree. Needs no CuTeDSL."""

ROWS = 64
"""The rows of a warpgroup's matrix, and so the query rows of a step."""
PANEL_BYTES = 128
"""The width of the 128-byte swizzle."""
DENSE_TOKENS = 2 * ROWS
"""The queries of one of `dense_forward`'s thread blocks."""
DENSE_WINDOW = 128
"""The keys that it reads at a time."""
NO_DOCUMENT = 2**31 - 1
"""The document's start for a query that has no block to score."""
