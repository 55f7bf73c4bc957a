"""How many hidden facts a model finds: densely, sparsely, and with the best possible selection."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_msa.checks import check_size
from jax_msa.models.batch import check_known
from jax_msa.models.decoder import Decoder
from jax_msa.models.retrieval_tasks import TASKS, Trial, make_trial
from jax_msa.models.sharding import constrain

MODES = ("dense", "sparse", "oracle")
_ANSWER_ROOM = 32  # tokens, so that all trials of a length share a compiled program


def measure_retrieval(
    model: Decoder,
    text: ArrayLike,
    length: int,
    *,
    modes: Sequence[str] = MODES,
    depths: int = 5,
    trials: int = 8,
    seed: int = 0,
) -> dict[str, np.ndarray]:
    """Hide facts in texts of `length` tokens, and ask for each at the end.

    Args:
        text: Tokens of natural text, of which each trial takes a stretch.
        modes: `"oracle"` is sparse, but reads the blocks that dense attention weighs most.
        depths: Places for the fact, in the middles of so many equal parts of the text.
        trials: For each task and depth.

    Returns:
        For each mode, whether greedy decoding gives the whole answer, `[tasks, depths, trials]`.
        The tasks are `retrieval_tasks.TASKS`.
    """
    if model.tokenizer is None:
        raise ValueError("measure_retrieval writes text, so the model needs a tokenizer")
    if not (text := np.asarray(text)).size or text.ndim != 1:
        raise ValueError(f"text must be a list of tokens, but has the shape {text.shape}")
    if text.dtype.kind not in "iu":
        raise TypeError(f"text must be integers, but got {text.dtype}")
    if isinstance(modes, str) or not set(modes) <= set(MODES):
        raise ValueError(f"modes must be a list of some of {MODES}, but got {modes!r}")
    check_size("length", length)
    check_size("depths", depths)
    check_size("trials", trials)
    found = {mode: np.zeros((len(TASKS), depths, trials), bool) for mode in modes}
    for at in np.ndindex(len(TASKS), depths, trials):
        rng, depth = np.random.default_rng([seed, length, *at]), (at[1] + 0.5) / depths
        trial = make_trial(TASKS[at[0]], model.tokenizer, text, length, depth, rng)
        for mode in modes:
            found[mode][at] = is_found(model, trial, mode)
    return found


def is_found(model: Decoder, trial: Trial, mode: str) -> bool:
    """Whether greedy decoding would give the answer.

    It would exactly when each of its tokens is the likeliest after those before it, so one forward
    pass decides.
    """
    tokens, count = trial
    check_known("the text has", tokens, model.config.vocabulary)
    likeliest = np.asarray(_likeliest(model, tokens[None, :-1], max(count, _ANSWER_ROOM), mode))[0]
    return np.array_equal(likeliest[-count:], tokens[-count:])


@nnx.jit(static_argnames=("count", "mode"))
def _likeliest(model: Decoder, tokens: ArrayLike, count: int, mode: str) -> jax.Array:
    return constrain(model.last_logits(tokens, count, mode=mode).argmax(axis=-1), jax.P())
