"""What the benchmark can time. A case is named `<shape>-[<rows>x]<length>[-<variant>]`."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_msa.cli import inputs
from jax_msa.cli.inputs import Arrays
from jax_msa.cli.programs import Decoding, Program, Replay, SimulatedShards, compiled
from jax_msa.cli.shapes import SHAPES, length, length_text

_POOL_BLOCKS = 32


class Variant(NamedTuple):
    description: str
    options: dict[str, Any]  # how its program differs from the step's
    baseline: str | None = None  # the variant that it is best compared with
    kind: type[Program] = Program
    selections: str = "random"


_GIVEN = {"given": ("block_indices",)}
_PACKED = {"given": ("segment_ids",)}
_SELECT = {"operation": "select_blocks"}
_ATTENTION = {"operation": "block_sparse_attention", **_GIVEN}
_FP8 = {"selection_dtype": "float8_e4m3fn"}


def _decoding(description: str, queries: int, baseline: str | None, **options: Any) -> Variant:
    options |= {"queries": queries, "given": ("query_offset",)}
    options |= {"forward_only": True, "unused": ("index_loss",)}
    return Variant(description, options, baseline, Decoding)


def _simulated(strategy: str, shards: int, per_step: int | None = None) -> Variant:
    description = f'the step with "{strategy}" over {shards} shards, all on this device'
    if per_step is not None:
        description += f", {per_step} at a time"
    options = {"strategy": strategy, "shards": shards, "shards_per_step": per_step}
    return Variant(description, options, "", SimulatedShards)


PLAIN_VARIANTS = {
    "": Variant("the step: selection, output, index loss and all five gradients", {}),
    "gradient": Variant("the step without the index loss's value", {"unread": ("index_loss",)}),
    "deterministic": Variant("the step with deterministic=True", {"deterministic": True}, ""),
    "donated": Variant("the step, each gradient taking its operand's memory", {"donate": True}, ""),
    "fp8": Variant("the step with FP8 selection", _FP8, ""),
    "packed": Variant("the step on documents of 100 to 60,000 tokens", _PACKED, ""),
    "warmup": Variant("the step of warmup_attention", {"operation": "warmup_attention"}),
    "attention": Variant("block_sparse_attention alone, forward and backward", _ATTENTION),
    "forward": Variant("its forward pass alone", _ATTENTION | {"forward_only": True}),
    "select": Variant("select_blocks alone", _SELECT),
    "select-fp8": Variant("select_blocks in FP8, with its recall", _SELECT | _FP8, "select"),
    "select-packed": Variant("select_blocks on packed documents", _SELECT | _PACKED, "select"),
    "random": Variant("the step, given a random selection", _GIVEN),
    **{
        name: Variant(f"the step, given {blocks}", _GIVEN, "random", selections=name)
        for name, blocks in [
            ("first", "that every token picks block 0"),
            ("recent", "the most recent blocks"),
            ("pool", f"draws from a pool of {_POOL_BLOCKS} blocks"),
        ]
    },
    "decode": _decoding("one token against a cache, selection included", 1, None),
    "decode4": _decoding("four tokens at a time", 4, "decode"),
    "decode-fp8": _decoding(
        "one token, with index keys cached in FP8",
        1,
        "decode",
        **_FP8,
        index_key_dtype="float8_e4m3fn",
    ),
    "decode-xla": _decoding("one token on the jnp implementation", 1, None, implementation="xla"),
    "prefill512": _decoding("a chunk of 512 tokens against a cache", 512, None),
    "prefill4K": _decoding("a chunk of 4,096", 4096, None),
    **{f"ring{shards}": _simulated("ring", shards) for shards in (8, 32)},
    **{f"ring{n}-by{k}": _simulated("ring", n, k) for n, k in ((8, 1), (32, 1), (32, 8))},
    **{f"gather{shards}": _simulated("all_gather", shards) for shards in (8, 32)},
}

SELECTIONS = {
    "drifting": "index queries change slowly, so neighbours select alike, as in trained models",
    "recorded": "attention reads the blocks of --recorded; a step still pays for selection",
}


def _with_selections(variant: Variant, selections: str) -> Variant | None:
    """The variant on drifting or recorded selections, or None where that means nothing."""
    operation = variant.options.get("operation", "sparse_attention")
    given = variant.options.get("given", ())
    is_step = operation == "sparse_attention"
    if operation == "warmup_attention" or (is_step and "block_indices" in given):
        return None
    variant = variant._replace(selections=selections)
    if variant.baseline == "":
        variant = variant._replace(baseline=selections)
    if selections == "drifting" or operation == "block_sparse_attention":
        return variant
    if is_step and variant.kind is Program and not given:
        return variant._replace(options=variant.options | _GIVEN, kind=Replay)
    return None


VARIANTS = PLAIN_VARIANTS | {
    f"{name}-{selections}".lstrip("-"): derived
    for name, variant in PLAIN_VARIANTS.items()
    for selections in SELECTIONS
    if (derived := _with_selections(variant, selections))
}

GROUPS = {
    "headline": "m3-32K m3-128K small-128K",
    "lengths": " ".join(f"{shape}-{2**n}K" for shape in ("m3", "small") for n in range(10)),
    "trained": "m3-128K m3-128K-drifting m3-128K-recorded m3-128K-gradient "
    "m3-128K-gradient-drifting m3-128K-gradient-recorded m3-32K-gradient-drifting "
    "qwen-0.6b-128K-gradient-drifting qwen-8b-128K-gradient-drifting m3-32x2K-gradient",
    "forward": "m3-128K-forward m3-128K-forward-drifting m3-128K-forward-recorded",
    "decoding": "m3-128K-decode m3-128K-decode4-drifting m3-128K-decode-xla m3-16x128K-decode "
    "m3-16x128K-decode-fp8 m3-1M-decode m3-1M-decode-fp8 m3-128K-prefill512-drifting "
    "m3-128K-prefill4K-drifting",
    "shards": "small-128K small-128K-gather8 small-128K-ring8 small-128K-ring32 "
    "small-128K-ring8-by1 small-128K-ring32-by8 small-128K-ring32-by1",
    "selection": "m3-128K-select m3-128K-select-fp8 m3-128K-select-packed m3-1M-select "
    "m3-1M-select-fp8",
    "skew": "m3-128K-random m3-128K-first m3-128K-recent m3-128K-pool",
    "million": "small-1M small-1M-fp8 m3-1M-donated",
    "all": "m3-8K headline small-32K m3-128K-attention m3-128K-packed m3-128K-deterministic "
    "m3-32K-warmup trained forward head256-128K shards decoding skew selection million",
}


class Case(NamedTuple):
    shape: str
    length: int
    variant: str = ""
    batch: int = 1

    @property
    def name(self) -> str:
        rows = f"{self.batch}x" if self.batch > 1 else ""
        return f"{self.shape}-{rows}{length_text(self.length)}-{self.variant}".rstrip("-")

    @property
    def selections(self) -> str:
        return VARIANTS[self.variant].selections

    @property
    def baseline(self) -> "Case | None":
        variant = VARIANTS[self.variant].baseline
        return None if variant is None else self._replace(variant=variant)

    def program(self, implementation: str) -> Program:
        variant = VARIANTS[self.variant]
        step: dict[str, Any] = {"operation": "sparse_attention", "implementation": implementation}
        sizes: dict[str, Any] = {"shape": SHAPES[self.shape], "length": self.length}
        return variant.kind(**step | variant.options, **sizes, batch=self.batch)

    def programs(self, implementation: str) -> list[Program]:
        """The timed program, and the exact selection if that gives its blocks or its recall."""
        program = self.program(implementation)
        needs_blocks = "block_indices" in program.given and self.selections != "recorded"
        if needs_blocks or (program.operation == "select_blocks" and program.selection_dtype):
            return [program, self._replace(variant="select").program(implementation)]
        return [program]


def parse(names: Iterable[str], with_recorded: bool = False) -> list[Case]:
    """The cases that case and group names stand for, in order and without repeats.

    Groups leave out their cases on recorded selections, unless `with_recorded`.
    """
    cases = []
    for name in names:
        if name in GROUPS:
            members = parse(GROUPS[name].split(), with_recorded)
            cases += [case for case in members if with_recorded or case.selections != "recorded"]
        else:
            cases.append(_parse_case(name))
    return list(dict.fromkeys(cases))


def _parse_case(name: str) -> Case:
    shapes = "|".join(map(re.escape, SHAPES))
    match = re.fullmatch(rf"({shapes})-(?:([1-9][0-9]*)x)?([^-]+)(?:-(.*))?", name)
    if not (match and (match[4] or "") in VARIANTS and 1 <= length(match[3]) <= 2**24):
        raise ValueError(
            f"{name!r} is not a case. Use <shape>-[<rows>x]<length>[-<variant>], with a shape of "
            f"{', '.join(SHAPES)}, a length from 1 to 16M and a variant of "
            f"{', '.join(filter(None, PLAIN_VARIANTS))}, with -drifting or -recorded where that "
            f"applies; or a group of {', '.join(GROUPS)}"
        )
    case = Case(match[1], length(match[3]), match[4] or "", int(match[2] or 1))
    program = case.program("cuda")
    if (program.queries or 0) >= case.length:
        raise ValueError(f"{name!r} needs a cache longer than its {program.queries} queries")
    if isinstance(program, SimulatedShards) and case.length % (2 * program.shards):
        raise ValueError(f"{name!r} needs a length that is a multiple of {2 * program.shards}")
    return case


def check_recording(case: Case, recording: np.ndarray | None) -> None:
    """Refuses a recording that cannot serve the case. A longer one serves with its first tokens."""
    if case.selections != "recorded":
        return
    if recording is None:
        raise ValueError(f"{case.name} needs recorded selections; pass --recorded FILE.npz")
    shape = SHAPES[case.shape]
    wanted = case.length, shape.index_heads, shape.top_k_blocks
    if recording[: case.length].shape != wanted:
        raise ValueError(
            f"the recorded blocks have shape {list(recording.shape)}, and {case.name} needs "
            f"{list(wanted)} or more tokens"
        )


def given_arrays(case: Case, implementation: str, recording: np.ndarray | None = None) -> Arrays:
    """The case's segment ids, offsets or block indices, on the device."""
    program, arrays = case.program(implementation), {}
    if "segment_ids" in program.given:
        arrays["segment_ids"] = inputs.segment_ids(inputs.document_lengths(case.length))
    if "query_offset" in program.given:
        arrays["query_offset"] = np.array(case.length - program.steps * (program.queries or 0))
    if "block_indices" in program.given and case.selections == "recorded":
        assert recording is not None
        arrays["block_indices"] = recording[: case.length]
    elif "block_indices" in program.given:
        blocks = np.array(exact_selection(case, implementation))
        arrays["block_indices"] = np.stack([_skew(row, case) for row in blocks])
    types = program.types()[2]
    return {
        name: jnp.asarray(np.broadcast_to(array.astype(np.int32), types[name].shape))
        for name, array in arrays.items()
    }


def exact_selection(case: Case, implementation: str) -> Any:
    """What the exact selection makes of the case's index branch, `[B, T, Hi, K]`."""
    program = case._replace(variant="select").program(implementation)
    operands = program.random_inputs(case.selections == "drifting")
    return compiled(program)(*operands, {})[1]["block_indices"]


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
    """The operations that one step's mathematics needs, whatever a kernel repeats or pads."""
    shape = program.shape
    packed = "segment_ids" in program.given
    lengths = inputs.document_lengths(program.length) if packed else [program.length]
    visible = np.concatenate([np.arange(1, size + 1, dtype=np.int64) for size in lengths])
    if program.queries:
        visible = visible[-program.steps * program.queries :]
    skipped_blocks = np.maximum(-(-visible // shape.block_size) - shape.top_k_blocks, 0)
    causal_pairs = int(visible.sum())
    attended_pairs = causal_pairs - int(skipped_blocks.sum()) * shape.block_size

    main_product = 2 * shape.head_size * shape.query_heads
    index_product = 2 * shape.index_size * shape.index_heads
    # The main branch has two products forward and five backward, and the index loss one and two.
    main = (2 if program.forward_only else 7) * main_product
    loss = 3 * index_product if "index_loss" in program.results else 0
    attention = {
        "sparse_attention": (main + loss) * attended_pairs,
        "warmup_attention": (main + loss) * causal_pairs,
        "block_sparse_attention": main * attended_pairs,
        "select_blocks": 0,
    }[program.operation]
    scores = program.selects and program.length > shape.top_k_blocks * shape.block_size
    selection = index_product * causal_pairs if scores else 0
    return program.batch * (attention + selection) // program.steps
