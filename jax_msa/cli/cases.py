"""What the benchmark can time. A case is named `<shape>-<length>[-<variant>]`."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_msa.cli.programs import SHAPES, Arrays, Program, compiled, length, length_text

_POOL_BLOCKS = 32
_DOCUMENT_TOKENS = (100, 60_000)


class Variant(NamedTuple):
    description: str
    program: dict[str, Any]  # how its program differs from the step's
    baseline: str | None = None  # the variant that it is best compared with


_GIVEN = {"given": ("block_indices",)}
_PACKED = {"given": ("segment_ids",)}
_SELECT = {"operation": "select_blocks"}
_FP8 = {"selection_dtype": "float8_e4m3fn"}
VARIANTS = {
    "": Variant("the step: selection, output, index loss and all five gradients", {}),
    "deterministic": Variant("the step with deterministic=True", {"deterministic": True}, ""),
    "donated": Variant("the step, each gradient taking its operand's memory", {"donate": True}, ""),
    "fp8": Variant("the step with FP8 selection", _FP8, ""),
    "packed": Variant("the step on documents of 100 to 60,000 tokens", _PACKED, ""),
    "warmup": Variant("the step of warmup_attention", {"operation": "warmup_attention"}),
    "attention": Variant(
        "block_sparse_attention alone, forward and backward",
        {"operation": "block_sparse_attention", **_GIVEN},
    ),
    "select": Variant("select_blocks alone", _SELECT),
    "select-fp8": Variant("select_blocks in FP8, with its recall", _SELECT | _FP8, "select"),
    "select-packed": Variant("select_blocks on packed documents", _SELECT | _PACKED, "select"),
    "random": Variant("the step, given a random selection", _GIVEN),
    "first": Variant("the step, given that every token picks block 0", _GIVEN, "random"),
    "recent": Variant("the step, given the most recent blocks", _GIVEN, "random"),
    "pool": Variant("the step, given draws from a pool of 32 blocks", _GIVEN, "random"),
}

GROUPS = {
    "headline": "m3-32K m3-128K small-128K",
    "lengths": " ".join(f"{shape}-{2**power}K" for shape in SHAPES for power in range(10)),
    "selection": "m3-128K-select m3-128K-select-fp8 m3-128K-select-packed m3-1M-select "
    "m3-1M-select-fp8",
    "skew": "m3-128K-random m3-128K-first m3-128K-recent m3-128K-pool",
    "million": "small-1M small-1M-fp8 m3-1M-donated",
    "all": "m3-8K headline small-32K m3-128K-attention m3-128K-packed m3-128K-deterministic "
    "m3-32K-warmup skew selection million",
}


class Case(NamedTuple):
    shape: str
    length: int
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.shape}-{length_text(self.length)}-{self.variant}".rstrip("-")

    @property
    def baseline(self) -> "Case | None":
        variant = VARIANTS[self.variant].baseline
        return None if variant is None else self._replace(variant=variant)

    def program(self, implementation: str) -> Program:
        step = Program("sparse_attention", SHAPES[self.shape], self.length, implementation)
        return dataclasses.replace(step, **VARIANTS[self.variant].program)


def parse(names: Iterable[str]) -> list[Case]:
    """The cases that case and group names stand for, in order and without repeats."""
    cases = []
    for name in names:
        if name in GROUPS:
            cases += parse(GROUPS[name].split())
            continue
        shape, _, rest = name.partition("-")
        tokens, _, variant = rest.partition("-")
        known = shape in SHAPES and variant in VARIANTS
        if not (known and tokens and 1 <= length(tokens) <= 2**24):
            raise ValueError(
                f"{name!r} is not a case. Use <shape>-<length>[-<variant>], with a shape of "
                f"{', '.join(SHAPES)}, a length from 1 to 16M and a variant of "
                f"{', '.join(filter(None, VARIANTS))}; or a group of {', '.join(GROUPS)}"
            )
        cases.append(Case(shape, length(tokens), variant))
    return list(dict.fromkeys(cases))


def given_arrays(case: Case, implementation: str) -> Arrays:
    """The case's segment ids or block indices, on the device."""
    given = case.program(implementation).given
    if "segment_ids" in given:
        lengths = document_lengths(case.length)
        ids = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        return {"segment_ids": jnp.asarray(ids[None])}
    if "block_indices" in given:
        blocks = np.array(random_selection(case, implementation))[0]
        return {"block_indices": jnp.asarray(_skew(blocks, case)[None])}
    return {}


def random_selection(case: Case, implementation: str) -> Any:
    """What the exact selection makes of the benchmark's random index branch, `[1, T, Hi, K]`."""
    program = case._replace(variant="select").program(implementation)
    return compiled(program)(*program.random_inputs(), {})[1]["block_indices"]


def document_lengths(total: int) -> list[int]:
    """The shortest, the longest, and then lengths spread evenly in their logarithm."""
    generator = np.random.default_rng(0)
    lengths = [_DOCUMENT_TOKENS[0], min(_DOCUMENT_TOKENS[1], total // 2)]
    while sum(lengths) < total:
        lengths.append(int(np.exp(generator.uniform(*np.log(_DOCUMENT_TOKENS)))))
    ends = np.unique(np.minimum([0, *np.cumsum(lengths)], total))
    return np.diff(ends).tolist()


def _skew(blocks: np.ndarray, case: Case) -> np.ndarray:
    """Changes an ascending selection `[T, Hi, K]` in place, but not its number of blocks."""
    tokens, heads, count = blocks.shape
    block_size = SHAPES[case.shape].block_size
    if case.variant == "first":
        blocks[..., 0] = 0
    elif case.variant == "recent":
        own = np.arange(tokens)[:, None, None] // block_size
        blocks[:] = np.where(blocks < 0, -1, np.maximum(own - count + 1, 0) + np.arange(count))
    elif case.variant == "pool":
        # The pool is the first blocks, which earlier tokens cannot but draw from.
        later = blocks[_POOL_BLOCKS * block_size :]
        generator = np.random.default_rng(0)
        draws = np.sort(generator.random((4096, _POOL_BLOCKS)).argsort()[:, : count - 1])
        later[..., :-1] = draws[generator.integers(len(draws), size=(len(later), heads))]
    return blocks


def useful_flops(program: Program) -> int:
    """The operations that the mathematics needs, whatever an implementation repeats or pads."""
    shape = program.shape
    packed = "segment_ids" in program.given
    lengths = document_lengths(program.length) if packed else [program.length]
    visible = np.concatenate([np.arange(1, size + 1, dtype=np.int64) for size in lengths])
    skipped_blocks = np.maximum(-(-visible // shape.block_size) - shape.top_k_blocks, 0)
    causal_pairs = int(visible.sum())
    attended_pairs = causal_pairs - int(skipped_blocks.sum()) * shape.block_size

    main = 14 * shape.head_size * shape.query_heads  # two products forward and five backward
    index = 2 * shape.index_size * shape.index_heads  # one product
    selection = 0 if "block_indices" in program.given else index * causal_pairs
    return {
        "sparse_attention": (main + 3 * index) * attended_pairs + selection,
        "warmup_attention": (main + 3 * index) * causal_pairs,
        "block_sparse_attention": main * attended_pairs,
        "select_blocks": selection,
    }[program.operation]
