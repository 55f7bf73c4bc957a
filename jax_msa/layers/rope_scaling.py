"""Scalings of the rotary frequencies for long contexts, under the names that transformers uses."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_msa.checks import check_number
from jax_msa.core.options import MAX_LENGTH

ScalingDict = Mapping[str, Any]
Scaled = tuple[np.ndarray, float]  # the frequencies, and the factor on the rotated channels

ORIGINAL_LENGTH = "original_max_position_embeddings"


class RopeScaling(dict[str, Any]):
    """Checked settings. Hashable, as Flax's static attributes must be, and writable as JSON."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def checked(given: Any, name: str = "rope_scaling") -> RopeScaling | None:
    """The settings that `given` holds, or None if it scales nothing."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{name} must be a dict such as {{'rope_type': 'linear', 'factor': 4.0}}, "
            f"but got {given!r}"
        )
    settings = {key: value for key, value in given.items() if value is not None}
    kind = settings.pop("rope_type", settings.pop("type", "default"))  # `type` is the older key
    if kind not in list(_METHODS):
        raise ValueError(f"{name}={given!r} is not supported; its rope_type may be {[*_METHODS]}")
    method = _METHODS[kind]
    if unknown := settings.keys() - {*method.required, *method.optional}:
        raise ValueError(f"{name}={given!r} holds {sorted(unknown)}, which {kind!r} does not take")
    if missing := [key for key in method.required if key not in settings]:
        raise ValueError(f"{name}={given!r} lacks {missing}")
    for key, value in settings.items():
        if key in ("truncate", "finetuned"):
            if not isinstance(value, bool):
                raise TypeError(f"{name}[{key!r}] must be True or False, but got {value!r}")
            continue
        check_number(f"{name}[{key!r}]", value, 0)
        if value == 0 and not key.startswith("mscale"):
            raise ValueError(f"{name}[{key!r}] must be positive, but got 0")
        settings[key] = int(value) if key == ORIGINAL_LENGTH else float(value)
    if settings.get("factor", 1) > MAX_LENGTH:
        raise ValueError(f"{name}'s factor must be at most 2**24, the longest sequence's length")
    if kind == "llama3" and settings["high_freq_factor"] < settings["low_freq_factor"]:
        raise ValueError(f"{name}'s high_freq_factor must be at least its low_freq_factor")
    return None if kind == "default" else RopeScaling(rope_type=kind, **settings)


def apply(scaling: ScalingDict | None, frequencies: np.ndarray, theta: float) -> Scaled:
    """Scale the `frequencies` that follow from the base `theta`."""
    settings = checked(scaling) or {"rope_type": "default"}
    return _METHODS[settings["rope_type"]].scale(settings, frequencies, theta)


def _unscaled(settings: ScalingDict, frequencies: np.ndarray, theta: float) -> Scaled:
    return frequencies, 1.0


def _linear(settings: ScalingDict, frequencies: np.ndarray, theta: float) -> Scaled:
    return frequencies / settings["factor"], 1.0


def _llama3(settings: ScalingDict, frequencies: np.ndarray, theta: float) -> Scaled:
    """Slow the pairs that make few turns over the original context, and keep the fast ones."""
    turns = frequencies * settings[ORIGINAL_LENGTH] / (2 * np.pi)
    slowed = np.interp(turns, (settings["low_freq_factor"], settings["high_freq_factor"]), (1, 0))
    return _blend(frequencies, settings["factor"], slowed), 1.0


def _yarn(settings: ScalingDict, frequencies: np.ndarray, theta: float) -> Scaled:
    """As Llama 3, but blended by the pair's number, and with sharper logits (arXiv 2309.00071)."""
    pairs, factor = len(frequencies), settings["factor"]

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(settings[ORIGINAL_LENGTH] / (2 * math.pi * turns), theta)

    first = pair_that_makes(settings.get("beta_fast", 32))
    last = pair_that_makes(settings.get("beta_slow", 1))
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)

    growth = 0.1 * math.log(max(factor, 1))
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    gain = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return _blend(frequencies, factor, slowed), settings.get("attention_factor", gain)


def _blend(frequencies: np.ndarray, factor: float, slowed: np.ndarray) -> np.ndarray:
    """Divided by `factor` where `slowed` is 1, and unchanged where it is 0."""
    return frequencies * (1 - slowed + slowed / factor)


class _Method(NamedTuple):
    scale: Callable[[ScalingDict, np.ndarray, float], Scaled]
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()


_METHODS = {
    "default": _Method(_unscaled),
    "linear": _Method(_linear, ("factor",), (ORIGINAL_LENGTH,)),
    "llama3": _Method(_llama3, ("factor", ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor")),
    "yarn": _Method(
        _yarn,
        ("factor", ORIGINAL_LENGTH),
        # Early YaRN checkpoints carry `finetuned`, which has no effect on this scaling.
        (
            "attention_factor",
            "beta_fast",
            "beta_slow",
            "mscale",
            "mscale_all_dim",
            "truncate",
            "finetuned",
        ),
    ),
}
