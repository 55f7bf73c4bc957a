"""Facts hidden in a long text and asked for at its end, in the manner of the RULER benchmark."""

import re
import string
from typing import NamedTuple

import numpy as np

from jax_msa.models.tokenizer import Tokenizer

TASKS = ("filler", "text", "lookalikes", "words", "ids", "several values")

_OPENING = "A fact is hidden in the text below. Find it, because you will be asked for it."
_FILLER = " The tide comes in. Gulls cross the bay. A boat drifts by. The day goes on as before."
_PLACES = ("harbour", "castle", "garden", "library", "bakery", "island", "museum", "bridge")
_WORDS = re.findall(
    r"\w+",
    "amber violin tiger marble copper lantern walnut falcon velvet glacier pepper saddle orchid "
    "thunder candle meadow anchor ribbon cactus dolphin ginger helmet jungle kettle lemon magnet",
)


class Trial(NamedTuple):
    """A text, a question and its right answer, which is the last `answer_length` tokens."""

    tokens: np.ndarray
    answer_length: int


def make_trial(
    task: str,
    tokenizer: Tokenizer,
    text: np.ndarray,
    length: int,
    depth: float,
    rng: np.random.Generator,
) -> Trial:
    """`length` tokens and one more, with the fact after the fraction `depth` of the text.

    Args:
        text: Tokens of natural text, from which a random stretch is taken.
    """

    def encode(text: str) -> np.ndarray:
        return tokenizer.encode(text, special_tokens=False)

    facts, question, answer = _wording(task, rng)
    opening, ending = tokenizer.encode(_OPENING), encode(f"{question} {answer}")
    needles = [encode(fact) for fact in facts]
    room = length + 1 - sum(map(len, [opening, *needles, ending]))
    if room < 0:
        raise ValueError(f"the task {task!r} needs {length - room} tokens, and has {length}")
    depths = np.array([depth, *rng.random(len(needles) - 1)])
    if task == "filler":  # Every fact, and the question, follows a whole sentence.
        filler = encode(_FILLER)
        haystack = np.resize(filler[::-1], room)[::-1]
        places = np.maximum(room - np.round((1 - depths) * room / len(filler)) * len(filler), 0)
    else:
        haystack = text[(rng.integers(len(text)) + np.arange(room)) % len(text)]
        places = np.round(depths * room)
    places = np.repeat(places.astype(int), [len(needle) for needle in needles])
    haystack = np.insert(haystack, places, np.concatenate(needles))
    return Trial(np.concatenate([opening, haystack, ending]), len(ending) - len(encode(question)))


def _wording(task: str, rng: np.random.Generator) -> tuple[list[str], str, str]:
    """The facts, of which the first is the one asked for; the question; and its answer."""
    place, *others = rng.permutation(_PLACES)[:4]
    number, *numbers = map(str, rng.integers(10_000, 100_000, 4))
    if task in ("filler", "text"):
        fact = f" The pass key is {number}. Remember it."
        return [fact], " What is the pass key? The pass key is", number
    if task == "lookalikes":
        pairs = zip([place, *others], [number, *numbers], strict=True)
        facts = [f" The door code of the {name} is {code}." for name, code in pairs]
        cue = f"door code of the {place}"
        return facts, f" What is the {cue}? The {cue} is", number
    if task == "several values":
        facts = [f" One lucky number of the {place} is {each}." for each in (number, numbers[0])]
        question = f" The {place} has two. One lucky number of the {place} is {numbers[0]}."
        return facts, f"{question} The other lucky number of the {place} is", number
    if task == "words":
        cue, value = f"password of the {place}", " ".join(rng.permutation(_WORDS)[:2])
    elif task == "ids":
        groups = ("".join(rng.choice(list(string.hexdigits[:16]), 4)) for _ in range(2))
        cue, value = f"booking id of the {place}", "-".join(groups)
    else:
        raise ValueError(f"task must be one of {TASKS}, but got {task!r}")
    return [f" The {cue} is {value}."], f" What is the {cue}? The {cue} is", value
