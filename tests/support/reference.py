"""Dense attention, its index loss and block selection in NumPy, sharing no code with the package.

Gradients are written out, so that nothing here compiles; test_reference.py holds them to autodiff.
"""

from typing import NamedTuple

import numpy as np

QUERIES_AT_ONCE = 64


def document_starts(segment_ids):
    """For each token of `[B, S]`, the position of its document's first token."""
    starts = np.zeros(segment_ids.shape, np.int64)
    changes = segment_ids[:, 1:] != segment_ids[:, :-1]
    starts[:, 1:] = np.where(changes, np.arange(1, segment_ids.shape[1]), 0)
    return np.maximum.accumulate(starts, axis=1)


def locate(case):
    """The key positions of each query's document start and of the query itself, both `[B, T]`."""
    (batch, queries), keys = case.query.shape[:2], case.key.shape[1]
    offset = keys - queries if case.query_offset is None else case.query_offset
    position = np.broadcast_to(np.reshape(offset, (-1, 1)) + np.arange(queries), (batch, queries))
    if case.segment_ids is None:
        return np.zeros_like(position), position
    starts = document_starts(case.segment_ids)
    return np.take_along_axis(starts, np.maximum(position, 0), axis=1), position


def own_blocks(case):
    """`[B, T]`: the block that holds each query. It is negative before the first key."""
    start, position = locate(case)
    return (position - start) // case.configuration.block_size


def block_scores(case):
    """`[B, T, Hi, blocks]` float64: each block's largest visible product, or -inf."""
    size = case.configuration.block_size
    index_query = case.index_query.astype(np.float64)
    batch, queries, heads, _ = index_query.shape
    index_key = case.index_key.astype(np.float64).repeat(heads // case.index_key.shape[2], axis=2)
    start, position = locate(case)
    scores = np.full((batch, queries, heads, -(-case.key.shape[1] // size)), -np.inf)
    for b in range(batch):
        products = index_query[b].transpose(1, 0, 2) @ index_key[b].transpose(1, 2, 0)
        for t in np.flatnonzero(position[b] >= 0):
            visible = products[:, t, start[b, t] : position[b, t] + 1]
            edges = np.arange(0, visible.shape[1], size)
            scores[b, t, :, : len(edges)] = np.maximum.reduceat(visible, edges, axis=1)
    return scores


def priorities(configuration, scores, own):
    """`scores` with +inf for the blocks that are always taken and -inf for those in the future."""
    block, own = np.arange(scores.shape[-1]), own[..., None, None]
    forced = (block < configuration.init_blocks) | (block > own - configuration.local_blocks)
    return np.where(block > own, -np.inf, np.where(forced, np.inf, scores))


def best_blocks(priority, count):
    """The `count` ids of highest priority, ties to the lower: ascending, then -1."""
    padding = np.full((*priority.shape[:-1], count), -np.inf)
    priority = np.concatenate([priority, padding], axis=-1)
    best = np.sort(np.argsort(-priority, axis=-1, kind="stable")[..., :count], axis=-1)
    return np.where(np.take_along_axis(priority, best, -1) > -np.inf, best, -1).astype(np.int32)


def select(case):
    priority = priorities(case.configuration, block_scores(case), own_blocks(case))
    return best_blocks(priority, case.configuration.top_k_blocks)


class Group(NamedTuple):
    """The `G` query heads of one index head, for `t` queries and `s` keys."""

    query: np.ndarray  # [G, t, D]
    key: np.ndarray  # [G, s, D] or [s, D]
    value: np.ndarray  # as the key
    index_query: np.ndarray  # [t, Di]
    index_key: np.ndarray  # [s, Di]
    attended: np.ndarray  # [t, s] bool
    sinks: np.ndarray  # [G]; -inf is no sink
    d_out: np.ndarray  # [G, t, D]
    d_lse: np.ndarray  # [G, t]
    d_loss: np.ndarray  # [t]


def softmax(xp, logits, attended):
    """Probabilities and LSE over the last axis; zeros and -inf where nothing is attended."""
    logits = xp.where(attended, logits, -xp.inf)
    largest = xp.nan_to_num(logits.max(-1, keepdims=True), neginf=0)
    weights = xp.exp(logits - largest)
    total = weights.sum(-1, keepdims=True)
    return weights / xp.maximum(total, 1), (largest + xp.log(total))[..., 0]


def attend_group(xp, group, scale, index_scale, stored):
    """A group's results for each query, and the weights of each pair for `key_gradients`.

    `xp` is NumPy or jax.numpy. `stored` rounds a value to the precision under study, and is
    applied to the operands and the result of each matrix product.
    """
    g = group
    scores = stored(g.query @ g.key.swapaxes(-1, -2))
    sinkless, sinkless_lse = softmax(xp, scores * scale, g.attended)
    lse = xp.logaddexp(sinkless_lse, g.sinks[:, None])
    finite_lse = xp.nan_to_num(lse, neginf=0)
    probabilities = stored(sinkless * xp.exp(sinkless_lse - finite_lse)[..., None])
    out = stored(probabilities @ g.value)

    d_probabilities = stored(g.d_out @ g.value.swapaxes(-1, -2))
    delta = (out * g.d_out).sum(-1) - g.d_lse
    d_scores = stored(probabilities * (d_probabilities - delta[..., None]))

    teacher = stored(stored(sinkless).mean(0))
    index_scores = stored(g.index_query @ g.index_key.T) * index_scale
    student, index_lse = softmax(xp, index_scores, g.attended)
    log_student = index_scores - xp.nan_to_num(index_lse, neginf=0)[:, None]
    loss = (teacher * (xp.log(xp.where(teacher > 0, teacher, 1)) - log_student)).sum(-1)
    d_index_scores = stored((stored(student) - teacher) * g.d_loss[:, None])

    rows = {
        "out": out,
        "lse": lse,
        "loss": loss,
        "d_query": stored(d_scores @ g.key * scale),
        "d_index_query": stored(d_index_scores @ g.index_key * index_scale),
        "d_sinks": -xp.exp(g.sinks[:, None] - finite_lse) * delta,
    }
    return rows, (probabilities, d_scores * scale, d_index_scores * index_scale)


def key_gradients(pairs, query, index_query, d_out):
    """What the queries send to keys and values, `[G, s, D]`, and to index keys, `[s, Di]`."""
    probabilities, d_scores, d_index_scores = pairs
    return {
        "d_key": d_scores.swapaxes(-1, -2) @ query,
        "d_value": probabilities.swapaxes(-1, -2) @ d_out,
        "d_index_key": d_index_scores.T @ index_query,
    }


def attend(case, blocks, precision):
    """Every result and gradient of `case`, by name, computed in the dtype `precision`.

    `blocks` is `[B, T, Hi, K]` of any integers, or None for all visible keys. A cotangent that is
    None counts as zero.
    """
    wide = np.float64 if precision == np.float64 else np.float32
    (batch, queries, heads, size), keys = case.query.shape, case.key.shape[1]
    _, _, index_heads, index_size = case.index_query.shape
    group_size = heads // index_heads
    scale = size**-0.5 if case.scale is None else case.scale
    index_scale = index_size**-0.5 if case.index_scale is None else case.index_scale

    def stored(x):
        return x.astype(precision, copy=False).astype(wide, copy=False)

    def heads_first(x, count, missing_shape=None):
        x = np.zeros(missing_shape) if x is None else x
        return x.astype(wide).swapaxes(1, 2).repeat(count // x.shape[2], axis=1)

    query, key, value = (heads_first(x, heads) for x in case.operands[:3])
    index_query, index_key = (heads_first(x, index_heads) for x in case.operands[3:])
    d_out = heads_first(case.d_out, heads, case.query.shape)
    d_lse = heads_first(case.d_lse, heads, case.query.shape[:3])
    d_loss = np.zeros((batch, queries), wide) if case.d_loss is None else case.d_loss.astype(wide)
    sinks = np.full(heads, -np.inf, wide) if case.sinks is None else case.sinks.astype(wide)
    start, position = locate(case)

    likes = {
        "out": query,
        "lse": d_lse,
        "loss": index_query[..., 0],
        "d_query": query,
        "d_key": key,
        "d_value": value,
        "d_index_query": index_query,
        "d_index_key": index_key,
        "d_sinks": d_lse,
    }
    results = {name: np.zeros_like(like) for name, like in likes.items()}
    for b, h, chunk in np.ndindex(batch, index_heads, -(-queries // QUERIES_AT_ONCE)):
        t = slice(chunk * QUERIES_AT_ONCE, (chunk + 1) * QUERIES_AT_ONCE)
        s = slice(start[b, t].min(), max(position[b, t].max(), 0) + 1)
        members = slice(h * group_size, (h + 1) * group_size)
        relative = np.arange(keys)[s] - start[b, t, None]
        attended = (relative >= 0) & (np.arange(keys)[s] <= position[b, t, None])
        if blocks is not None:
            block = relative // case.configuration.block_size
            attended &= (block[:, None] == blocks[b, t, h, :, None]).any(axis=1)
        group = Group(
            query[b, members, t],
            key[b, members, s],
            value[b, members, s],
            index_query[b, h, t],
            index_key[b, h, s],
            attended,
            sinks[members],
            d_out[b, members, t],
            d_lse[b, members, t],
            d_loss[b, t] / index_heads,
        )
        with np.errstate(divide="ignore"):
            rows, pairs = attend_group(np, group, scale, index_scale, stored)
        columns = key_gradients(pairs, group.query, group.index_query, group.d_out)
        for parts, tokens in ((rows, t), (columns, s)):
            for name, part in parts.items():
                of_index_head = name == "loss" or "index" in name
                results[name][b, h if of_index_head else members, tokens] += part

    results = {name: x.swapaxes(1, 2) for name, x in results.items()}
    for name in ("key", "value", "index_key"):
        shape = getattr(case, name).shape
        shared = results[f"d_{name}"].reshape(*shape[:3], -1, shape[3])
        results[f"d_{name}"] = stored(shared.sum(axis=3))
    results["loss"] = results["loss"].mean(axis=2)
    results["d_sinks"] = results["d_sinks"].sum(axis=(0, 1))
    return results
