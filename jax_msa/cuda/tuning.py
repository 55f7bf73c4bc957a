"""The thresholds that decide how work is divided between the kernels, each with its reason.

They change speed and memory, and results only by the order of sums. They live outside `kernels/`,
where any edit recompiles every cubin. `key_major/plan.py` defines edges, spans and rounds.
"""

from jax_msa.kernels.abi import MOST_SPLITS, ROWS

# Which kernel takes a block

SHARED_FRACTION = 0.58
"""A tile computes a window for all its rows, which pays if this fraction of them selected it."""

# The sizes of spans and rounds

ROUND_BYTES = 2 << 30
"""The size of a round's partial results, on a GPU with memory to spare."""
SCRATCH_FRACTION = 16
"""A round's partial results take at most one part in this many of the GPU's memory."""
CACHED_QUERY_BYTES = 16 << 20
"""A span's queries should stay in the L2 cache, since each is read once for each of its edges."""
FORWARD_EDGES = 64
"""Enough edges for a window to pay for loading its keys."""
BACKWARD_EDGES = 1024
"""Enough edges for a window to pay for writing out its gradients."""
CACHED_INDEX_TOKENS = 1 << 15
"""The index queries that stay in the L2 cache together with the sums of their gradients."""
CACHED_SUM_BYTES = 32 << 20
"""The sums of dQ that stay in the L2 cache while all else passes through. Shorter runs of tokens
would keep their queries there too, but write out each window's gradients more often."""


def fills_windows(keys: int, selected: int, block_size: int) -> bool:
    """Whether a run of cached queries brings each window enough edges for adding dQ to pay."""
    return keys // block_size <= 64 * selected


# The work of a key-major thread block

LEAST_CTA_STEPS = 4
"""The least work that is worth a thread block."""
MASK_COST = 0.25
"""What an edge that needs a mask costs beyond one that does not."""
WINDOW_STEPS = 2
"""What a new window costs, in steps."""
LEAST_BOX_ROWS = 4
"""Threads gather fewer rows than this faster than TMA does."""
MOST_COMPARISONS = 2**23
"""Up to this many, `count_below` compares all pairs in one kernel, which beats a search."""

# A ring's launches, in thread blocks for each multiprocessor

WAVES = 4
"""Enough to even out spans of unequal work."""
ACCUMULATING_CTAS = 16
"""For a launch that adds to the totals, whose amount of work only the device knows."""

# Selection's 8-bit filter. Its costs count exact scores, of one query and 128 keys.

ESTIMATE_COST = 0.55
"""Of an 8-bit score."""
RESCORING_COST = 500
"""Of sorting, rescoring and ranking one query's shortlist."""
LEAST_FILTERED_KEYS = 3 << 17
"""With fewer keys, those costs leave too little to gain."""
LEAST_FILTERED_ROWS = 1 << 17
"""Enough queries to fill the GPU several times, and to pay for rounding the keys."""
RESCORED_ROWS = 1 << 19
"""The queries whose shortlists are sorted at once. Each takes about 1.5 KiB."""

# Selection


def selection_tile(count: int, size: int, itemsize: int, wgmma: bool) -> tuple[int, int]:
    """The most queries, and keys at a time, that fit in registers beside lists of `count`."""
    crowding = (count > 16) + (count > 32)
    if size * itemsize > 256:  # A query takes twice the registers.
        return 128, [128, 64, 32][crowding]
    if wgmma:
        return [(256, 128), (128, 128), (128, 64)][crowding]
    if itemsize == 1:  # `mma.sync` needs registers for the keys too, and more to widen FP8.
        return 128, 16 if size > 128 and crowding else 32
    # With short lists a consumer holds two bands of queries, which share each read of keys.
    return [(256, 64), (128, 64), (128, 32)][crowding]


def tcgen05_selection_tile(count: int, block_size: int) -> tuple[int, int]:
    """Queries are in shared memory, so only the lists compete with the products for registers."""
    if block_size == 64:  # Read in two parts, such a block makes ptxas spill beside long lists.
        return 256, block_size
    return 256, 128 if count <= 16 else 64 if count <= 32 else 32


def selection_splits(
    ctas: int, rows: int, queries: int, keys: int, block_size: int, multiprocessors: int
) -> int:
    """How many thread blocks divide the candidates of each of `ctas` runs of queries."""
    blocks = keys // block_size
    if rows == ROWS:  # Bound by memory. Several waves even out rows of different lengths.
        splits = min(blocks // 2, multiprocessors, -(-4 * multiprocessors // ctas))
    elif keys >= 2 * queries:  # A chunk of a long prompt.
        splits = min(blocks // 8, 2 * multiprocessors // ctas)
    else:
        splits = 1
    return max(1, min(splits, MOST_SPLITS))
