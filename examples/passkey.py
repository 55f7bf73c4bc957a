"""The passkey test: can a model repeat a number that is hidden in a long, dull text?"""

from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from command_line import InputError
from jax_msa.models import Decoder, Tokenizer

OPENING = "A pass key is hidden in the text below. Find it, because you will be asked for it."
FILLER = " The tide comes in. Gulls cross the bay. A boat drifts by. The day goes on as before."
NEEDLE = " The pass key is {key}. Remember it."
QUESTION = " What is the pass key? The pass key is"
ANSWER_ROOM = 8  # tokens; five digits and a space take six at most


class Trial(NamedTuple):
    tokens: np.ndarray  # the text, the question and the right answer
    answer_length: int


def make_trial(tokenizer: Tokenizer, key: int, length: int, depth: float) -> Trial:
    """`length` tokens and one more, with the key after the fraction `depth` of the filler."""

    def encode(text: str) -> np.ndarray:
        return tokenizer.encode(text, special_tokens=False)

    opening, needle = tokenizer.encode(OPENING), encode(NEEDLE.format(key=key))
    ending, filler = encode(f"{QUESTION} {key}"), encode(FILLER)
    room = length + 1 - len(opening) - len(needle) - len(ending)
    if room < 0:
        raise InputError(f"the passkey test needs {length - room} tokens, and has {length}")
    # The filler is cut at its start, so that the needle and the question follow whole sentences.
    haystack = np.resize(filler[::-1], room)[::-1]
    place = max(room - round((1 - depth) * room / len(filler)) * len(filler), 0)
    tokens = np.concatenate([opening, haystack[:place], needle, haystack[place:], ending])
    return Trial(tokens, len(ending) - len(encode(QUESTION)))


def is_found(model: Decoder, trial: Trial, mode: str) -> bool:
    """Whether greedy decoding would give the key.

    It would exactly when each of the key's tokens is the likeliest after those before it, so one
    forward pass decides.
    """
    tokens, count = trial
    likeliest = np.asarray(_likeliest(model, tokens[None, :-1], mode))[0]
    return np.array_equal(likeliest[-count:], tokens[-count:])


@nnx.jit(static_argnames="mode")
def _likeliest(model: Decoder, tokens: ArrayLike, mode: str) -> jax.Array:
    return model.last_logits(tokens, ANSWER_ROOM, mode=mode).argmax(axis=-1)
