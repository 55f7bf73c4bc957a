"""Whether numbers are right, and where they are not.

An array's largest error may be twice that of the reference computed in the input's precision, plus
a rounding floor. The rule is applied to each run of about 128 tokens by itself, because the first
tokens have values a hundred times those of the last, and would hide their errors.
"""

import jax.numpy as jnp
import numpy as np

from tests.support import reference

RUN = 128
GRADIENTS = ("d_query", "d_key", "d_value", "d_index_query", "d_index_key")
FLOAT32_NOISE = 64 * float(np.finfo(np.float32).eps)


def rounding_floor(name, dtype, largest, unit):
    """One step of `dtype` at the largest value, and what float32 sums of size `unit` leave over."""
    limits = jnp.finfo(dtype)
    steps = 1 / 16 if name in ("lse", "loss") else 1  # These two are returned in float32.
    step = float(limits.eps) * largest + float(limits.smallest_subnormal)
    return steps * step + FLOAT32_NOISE * max(largest, unit)


def distance(actual, expected):
    """The absolute difference, where equal infinities agree and NaN is infinitely wrong."""
    with np.errstate(invalid="ignore"):
        difference = np.where(actual == expected, 0, np.abs(actual - expected))
    return np.where(np.isnan(difference), np.inf, difference)


def fault(name, actual, expected, rough, dtype, unit):
    """What is wrong with one array, or None."""
    if actual.shape != expected.shape:
        return f"{name}: shape {actual.shape}, expected {expected.shape}"
    actual = actual.astype(expected.dtype)
    if actual.ndim == 1:
        actual, expected, rough = (x if x is None else x[None] for x in (actual, expected, rough))
    error = distance(actual, expected)
    tokens = actual.shape[1]
    bound = np.empty((1, tokens) + (1,) * (actual.ndim - 2))
    for indices in np.array_split(np.arange(tokens), max(1, tokens // RUN)):
        run = np.s_[:, indices[0] : indices[-1] + 1]
        largest = float(np.abs(expected[run]).max(where=np.isfinite(expected[run]), initial=0))
        floor = rounding_floor(name, dtype, largest, unit)
        step = float(jnp.finfo(dtype).eps) * largest
        rough_error = step if rough is None else distance(rough[run], expected[run]).max()
        assert np.isfinite(rough_error), f"the reference for {name} is not finite"
        bound[run] = 2 * rough_error + floor
    wrong = error > bound
    if not wrong.any():
        return None
    worst = tuple(int(i) for i in np.unravel_index(np.argmax(error / bound), error.shape))
    spans = ", ".join(f"{axis.min()}..{axis.max()}" for axis in np.nonzero(wrong))
    return (
        f"{name}{list(worst)} is {actual[worst]:.6g}, expected {expected[worst]:.6g}: "
        f"error {error[worst]:.3g}, bound {bound.flat[worst[1]]:.3g}; {wrong.sum()} of "
        f"{wrong.size} wrong ({np.isnan(actual).sum()} NaN), within [{spans}]"
    )


def unmatched(actual, expected, without=()):
    """A line for each name that only one side has, but for those that `actual` may be `without`."""
    missing = [name for name in expected if name not in actual and name not in without]
    extra = [name for name in actual if name not in expected]
    return [f"{name} is missing" for name in missing] + [f"{name} is extra" for name in extra]


def faults(actual, expected, rough, dtype, unit=1.0, *, without=()):
    """A line for each wrong, missing or extra array. All three map names to `[B, tokens, ...]`.

    `rough` is the reference in the precision `dtype`; without one, its error is taken to be one
    step of `dtype` at the largest value. `unit` is the size of the cotangents. `without` names the
    results that the caller did not compute. A selection is left to `selection_faults`.
    """
    actual, expected = ({n: x[n] for n in x if n != "blocks"} for x in (actual, expected))
    found = (
        fault(name, np.asarray(x), expected[name], rough and rough[name], dtype, unit)
        for name, x in actual.items()
        if name in expected
    )
    return unmatched(actual, expected, without) + [line for line in found if line]


def invalid_selection_faults(configuration, blocks, own):
    """What is wrong with `blocks` whatever the scores: their number, order and forced members."""
    if blocks.dtype != np.int32 or blocks.shape[-1] != configuration.top_k_blocks:
        return [f"blocks: {blocks.dtype}{list(blocks.shape)}"]
    own, place = own[..., None, None], np.arange(blocks.shape[-1])
    used = np.broadcast_to(place <= own, blocks.shape)
    forced = (blocks < configuration.init_blocks) | (blocks > own - configuration.local_blocks)
    forced_count = np.clip(own + 1, 0, configuration.init_blocks + configuration.local_blocks)
    rules = {
        "are not padded with -1": ~used & (blocks != -1),
        "have an id out of range": used & ((blocks < 0) | (blocks > own)),
        "do not ascend": used[..., 1:] & (np.diff(blocks) <= 0),
        "lack a forced block": (used & forced).sum(-1, keepdims=True) != forced_count,
    }
    lines = []
    for rule, broken in rules.items():
        if len(rows := np.argwhere(broken.any(-1))):
            first = tuple(rows[0].tolist())
            lines.append(
                f"blocks: {len(rows)} rows {rule}; the first is {list(first)}, "
                f"with own block {own[first[:2]].item()}: {blocks[first].tolist()}"
            )
    return lines


def selection_faults(configuration, blocks, scores, own, tolerance):
    """Those above, or else the rows that miss a block better by more than `tolerance[b, t, h]`."""
    if lines := invalid_selection_faults(configuration, blocks, own):
        return lines
    priority = reference.priorities(configuration, scores, own)
    expected = reference.best_blocks(priority, configuration.top_k_blocks)

    def ranked(ids):
        return np.sort(np.where(ids >= 0, np.take_along_axis(priority, ids, -1), -np.inf))

    gap = distance(ranked(blocks), ranked(expected)).max(-1)
    if not (wrong := gap > tolerance).any():
        return []
    worst = tuple(int(i) for i in np.unravel_index(np.argmax(gap * wrong), gap.shape))
    return [
        f"blocks{list(worst)} is {blocks[worst].tolist()}, expected {expected[worst].tolist()}: "
        f"score gap {gap[worst]:.3g}, bound {tolerance[worst]:.3g}; "
        f"{wrong.sum()} of {wrong.size} rows wrong"
    ]


def largest_products(index_query, index_key):
    """`[B, T, Hi]`: a bound on each row's scores, to which their rounding is proportional."""
    query_norm, key_norm = (
        np.linalg.norm(np.asarray(x).astype(np.float32), axis=-1) for x in (index_query, index_key)
    )
    return query_norm * np.nanmax(key_norm, axis=(1, 2), keepdims=True)


def case_selection_faults(case, blocks, rounding=FLOAT32_NOISE):
    tolerance = rounding * largest_products(case.index_query, case.index_key)
    scores, own = reference.block_scores(case), reference.own_blocks(case)
    return selection_faults(case.configuration, blocks, scores, own, tolerance)


def references(case, blocks):
    """The exact and the rough results of `case` on the selection `blocks`.

    The second result is the LSE for a case of `cases.as_block_sparse`, and else the loss.
    """
    dtype = case.query.dtype
    absent = ["lse" if case.d_lse is None else "loss"] + ["d_sinks"] * (case.sinks is None)
    return tuple(
        {name: x for name, x in reference.attend(case, blocks, each).items() if name not in absent}
        for each in (np.float64 if dtype == np.float32 else np.float32, dtype)
    )


def report(lines):
    __tracebackhide__ = True
    if lines:
        raise AssertionError("\n".join(["wrong results:", *lines]))


def check(case, results, *, without=()):
    """Judge all that `cases.run` returns, with the selection fixed to the one that it used."""
    __tracebackhide__ = True
    blocks = results.get("blocks", case.block_indices)
    lines = case_selection_faults(case, blocks) if "blocks" in results else []
    report(lines + faults(results, *references(case, blocks), case.query.dtype, without=without))


def check_identical(actual, expected, *, without=()):
    """Both have the same names, and each array equals its namesake exactly and holds no NaN."""
    __tracebackhide__ = True
    lines = unmatched(actual, expected, without)
    for name in filter(expected.__contains__, actual):
        x, y = (np.asarray(each[name]).astype(np.float64) for each in (actual, expected))
        if x.shape != y.shape:
            lines.append(f"{name}: shape {x.shape}, expected {y.shape}")
        elif (wrong := x != y).any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            lines.append(
                f"{name}{list(first)} is {x[first]:.9g}, expected {y[first]:.9g}; "
                f"{wrong.sum()} of {wrong.size} differ, by up to {distance(x, y).max():.3g}"
            )
    report(lines)
