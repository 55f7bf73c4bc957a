"""Judges a step that is too long for a dense reference, at a few windows of tokens.

A window's rows are recomputed from the keys that they attend, and the gradients of its keys from
every query that attends them. All heavy work stays on the device. A case here has one batch row,
as many queries as keys, and at least as many index heads as KV heads.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import cases, judge, reference

WINDOW = judge.RUN
OF_ROWS = ("out", "loss", "d_query", "d_index_query")
OF_KEYS = ("d_key", "d_value", "d_index_key")

# These programs run for a moment, so tuning their matrix products would take longer than it saves.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def outline(configuration, tokens, packed=False):
    """A case of shapes alone."""
    case = cases.draw(configuration, 1, 1, segment_ids=cases.documents([1]) if packed else None)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, tokens, *x.shape[2:]), x.dtype), case)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def device_normal(seed, shape, dtype):
    """Drawn in pieces, so that no float32 copy of the whole array exists."""
    pieces = int(np.gcd(shape[1], 64))
    piece = (shape[1] // pieces, *shape[2:])
    keys = jax.random.split(jax.random.key(seed), pieces)
    drawn = jax.lax.map(lambda key: jax.random.normal(key, piece, jnp.float32).astype(dtype), keys)
    return drawn.reshape(shape)


def draw(configuration, tokens, lengths=None):
    """As `cases.draw`, on the device. `lengths` are those of the documents."""
    shapes, structure = jax.tree.flatten(outline(configuration, tokens))
    case = structure.unflatten(device_normal(i, x.shape, x.dtype) for i, x in enumerate(shapes))
    return case.replace(segment_ids=jnp.asarray(cases.documents(lengths))) if lengths else case


@functools.partial(jax.jit, static_argnames="block_size")
def attends_any(blocks, start, windows, block_size):
    """`[T, Hi]`: whether a query attends a key of the windows that begin at `windows`."""
    token, start = jnp.arange(len(start))[:, None, None, None], start[:, None, None, None]
    if blocks is None:
        first, last = start, token
    else:
        first = start + blocks[0, ..., None] * block_size
        last = jnp.where(first >= start, jnp.minimum(first + block_size - 1, token), -1)
    return ((first < windows + WINDOW) & (last >= windows)).any(axis=(2, 3))


@functools.partial(jax.jit, compiler_options=UNTUNED)
def visit(case, blocks, start, head, tokens, counted, sample, rough):
    """For one index head: the rows of `tokens`, and what the `counted` of them send to `sample`."""
    c = case.configuration
    group_size, length = c.query_heads // c.index_heads, len(start)
    members = head * group_size + jnp.arange(group_size)
    limits = jnp.finfo(c.dtype)

    def stored(x):
        return jnp.where(rough, jax.lax.reduce_precision(x, limits.nexp, limits.nmant), x)

    def attend(tokens, counted, keys):
        """`keys` ascend, and those not less than `length` are padding."""

        def of_keys(x):
            own_head = head * x.shape[2] // c.index_heads
            return x[0, jnp.minimum(keys, length - 1), own_head].astype(jnp.float32)

        def of_members(x):
            return x[0, tokens[None, :], members[:, None]].astype(jnp.float32)

        group = reference.Group(
            query=of_members(case.query),
            key=of_keys(case.key),
            value=of_keys(case.value),
            index_query=case.index_query[0, tokens, head].astype(jnp.float32),
            index_key=of_keys(case.index_key),
            attended=(keys >= start[tokens, None]) & (keys <= tokens[:, None]),
            sinks=jnp.full(group_size, -jnp.inf),
            d_out=of_members(case.d_out),
            d_lse=0.0,
            d_loss=case.d_loss[0, tokens] / c.index_heads,
        )
        scales = c.head_size**-0.5, c.index_size**-0.5
        rows, pairs = reference.attend_group(jnp, group, *scales, stored)
        column = jnp.minimum(jnp.searchsorted(keys, sample), len(keys) - 1)
        present = (keys[column] == sample) & counted[:, None]
        pairs = tuple(x[..., column] * present for x in pairs)
        return {x: rows[x] for x in OF_ROWS}, (pairs, group.query, group.index_query, group.d_out)

    def attend_selected(token, counted):
        ids = blocks[0, token, head, :, None]
        keys = jnp.where(ids >= 0, start[token] + ids * c.block_size, length)
        return attend(token[None], counted[None], (keys + jnp.arange(c.block_size)).ravel())

    def join_tokens(x):
        """From a mapped axis over single tokens to the token axis of a `Group`."""
        return x[:, :, 0].swapaxes(0, 1) if x.ndim == 4 else x[:, 0]

    with jax.default_matmul_precision("highest"):
        if blocks is None:
            rows, sources = attend(tokens, counted, jnp.arange(length))
        else:
            rows, sources = jax.tree.map(join_tokens, jax.vmap(attend_selected)(tokens, counted))
        columns = reference.key_gradients(*sources)
    return rows, {name: x.sum(axis=0) if x.ndim == 3 else x for name, x in columns.items()}


def recompute(case, blocks, start, sample, rough, tokens_at_once):
    """The reference at the tokens `sample`, in float32 or, if `rough`, in the input's precision."""
    c = case.configuration
    involved = np.array(attends_any(blocks, start, sample[::WINDOW], c.block_size))
    involved[sample] = False
    involved = np.broadcast_to(involved, (len(start), c.index_heads))
    heads = []
    for head in range(c.index_heads):
        tokens = np.concatenate([sample, np.flatnonzero(involved[:, head])]).astype(np.int32)
        padded = np.pad(tokens, (0, -len(tokens) % tokens_at_once))
        counted = np.arange(len(padded)) < len(tokens)
        rows, total = [], dict.fromkeys(OF_KEYS, 0.0)
        for first in range(0, len(padded), tokens_at_once):
            chunk = slice(first, first + tokens_at_once)
            part, sent = visit(
                case, blocks, start, head, padded[chunk], counted[chunk], sample, rough
            )
            total = {name: total[name] + sent[name] for name in OF_KEYS}
            if first < len(sample):
                rows.append(part)
        heads.append((rows, total))

    def by_head(name):
        """`[heads, sample, ...]`"""
        if name in OF_KEYS:
            return np.stack([total[name] for _, total in heads])
        parts = [[np.asarray(part[name]) for part in rows] for rows, _ in heads]
        parts = [[x if x.ndim == 3 else x[None] for x in rows] for rows in parts]
        return np.concatenate([np.concatenate(rows, axis=1) for rows in parts])[:, : len(sample)]

    results = {name: by_head(name).swapaxes(0, 1)[None] for name in OF_ROWS + OF_KEYS}
    results["loss"] = results["loss"].mean(axis=2)
    for name in OF_KEYS:
        count, size = getattr(case, name[2:]).shape[2:]
        summed = results[name].reshape(1, len(sample), count, -1, size).sum(axis=3)
        results[name] = summed.astype(c.dtype).astype(np.float32) if rough else summed
    return results


@functools.partial(jax.jit, compiler_options=UNTUNED)
def block_scores(case, start, sample):
    """As `reference.block_scores`, in float32, and `judge.largest_products`, at `sample`."""
    c, length = case.configuration, len(start)
    index_key = case.index_key[0].astype(jnp.float32)
    relative = jnp.arange(length + -length % c.block_size)

    def score(token):
        query = case.index_query[0, token].astype(jnp.float32)
        query = query.reshape(c.index_key_heads, -1, c.index_size)
        products = jnp.einsum("kgd,skd->kgs", query, index_key, precision="highest")
        keys = start[token] + relative
        products = products.reshape(c.index_heads, length)[:, jnp.minimum(keys, length - 1)]
        products = jnp.where(keys <= token, products, -jnp.inf)
        norm = jnp.linalg.norm(query, axis=-1).ravel()
        return products.reshape(c.index_heads, -1, c.block_size).max(axis=-1), norm

    scores, query_norm = jax.lax.map(score, sample)
    return scores[None], query_norm[None] * jnp.linalg.norm(index_key, axis=-1).max()


@jax.jit
def take(results, sample):
    """The results at `sample`, and whether each is finite everywhere."""
    finite = {
        name: jnp.isfinite(x).all(axis=tuple(range(2, x.ndim))) for name, x in results.items()
    }
    return {name: x[:, sample] for name, x in results.items()}, finite


def faults(case, results, windows, tokens_at_once=512):
    """What is wrong with `results` in the windows that begin at `windows`, which do not overlap.

    Empties `results`, to make room on the device.
    """
    c, length = case.configuration, case.query.shape[1]
    sample = (np.sort(windows)[:, None] + np.arange(WINDOW)).ravel().astype(np.int32)
    assert (np.diff([-1, *sample, length]) > 0).all()
    ids = np.zeros((1, length)) if case.segment_ids is None else np.asarray(case.segment_ids)
    starts = reference.document_starts(ids)[0].astype(np.int32)
    start, blocks = jnp.asarray(starts), results.get("blocks")
    actual, finite = jax.device_get(take(results, sample))
    results.clear()

    lines = [
        f"{name} is not finite at {(~x).sum()} tokens, from {np.argmin(x)} on"
        for name, x in finite.items()
        if not x.all()
    ]
    if blocks is not None:
        scores, largest = jax.device_get(block_scores(case, start, sample))
        own = ((sample - starts[sample]) // c.block_size)[None]
        tolerance = judge.FLOAT32_NOISE * largest
        lines += judge.selection_faults(c, actual["blocks"], scores, own, tolerance)
    exact, rough = (
        recompute(case, blocks, start, sample, x, tokens_at_once) for x in (False, True)
    )
    lines += judge.faults(actual, exact, rough, c.dtype)
    where = f"tokens count through the windows of {WINDOW} at {sample[::WINDOW].tolist()}"
    return lines and [*lines, where]
