"""Parameters and a half-full decoding cache as version 0.1.0 stored them, with its next output."""

import json
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from jax_msa import SparseAttention, linen
from tests.support.layer_cases import (
    assert_close,
    call,
    exact_and_quick,  # noqa: F401
)


def as_arrays(tree):
    if isinstance(tree, dict):
        return {name: as_arrays(each) for name, each in tree.items()}
    array = np.array(tree)
    return array.astype(np.int32 if array.dtype.kind == "i" else np.float32)


STORED = json.loads(Path(__file__).with_name("stored_by_0.1.0.json").read_text())
OPTIONS = STORED.pop("options")
STORED = as_arrays(STORED)


def test_nnx_restores_them_and_decodes_on(tmp_path):
    layer = SparseAttention(in_features=3, rngs=nnx.Rngs(0), **OPTIONS)
    layer.init_cache((2, 8, 3))
    target = nnx.to_pure_dict(nnx.state(layer, nnx.Not(nnx.PathContains("cached_documents"))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", STORED["params"] | STORED["cache"])
        checkpointer.wait_until_finished()
        nnx.update(layer, checkpointer.restore(tmp_path / "state", target))
    assert_close(call(layer, STORED["next_x"], decode=True)[0], STORED["next_y"])
    assert layer.cache_index[...].tolist() == [8, 6]


def test_linen_takes_them_unchanged():
    twin = linen.SparseAttention(**OPTIONS, decode=True)
    variables = {name: STORED[name] for name in ("params", "cache")}
    (y, _), after = jax.jit(lambda v: twin.apply(v, STORED["next_x"], mutable="cache"))(variables)
    assert_close(y, STORED["next_y"])
    assert after["cache"].keys() == STORED["cache"].keys()
