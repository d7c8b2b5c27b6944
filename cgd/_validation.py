"""Validation of scalar parameters. Each function returns the value as its built-in type."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cgd._types import Sampling, Seed

SAMPLINGS: tuple[Sampling, ...] = "shuffle", "draw", "in_order"
SCHEDULES = "auto", "constant", "invscaling", "cosine", "adaptive"
MAX_SHUFFLED_ROWS = 2**32


def raise_invalid_parameter(name: str, requirement: str, value: object) -> NoReturn:
    raise ValueError(f"{name} must be {requirement}, not {value!r}.")


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def validate_float(
    name: str, value: Any, *, is_positive: bool = False, below: float = math.inf
) -> float:
    is_real = type(value) is float or (isinstance(value, numbers.Real) and type(value) is not bool)
    if not (is_real and (value > 0 if is_positive else value >= 0) and value < below):
        lower = "a number above 0" if is_positive else "a number, 0 or more"
        upper = f"below {below:g}" if below < math.inf else "finite"
        raise_invalid_parameter(name, f"{lower} and {upper}", value)
    return float(value)


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    if not (type(value) is int or isinstance(value, np.integer)) or value < minimum:
        raise_invalid_parameter(name, f"an integer, {minimum} or more", value)
    return int(value)


def validate_boolean(name: str, value: object) -> bool:
    if value is not True and value is not False and not isinstance(value, np.bool_):
        raise_invalid_parameter(name, "True or False", value)
    return bool(value)


def validate_choice[T](name: str, value: object, choices: tuple[T, ...]) -> T:
    if not isinstance(value, str | None) or value not in choices:
        raise_invalid_parameter(name, "one of " + ", ".join(map(repr, choices)), value)
    return choices[choices.index(value)]


def validate_callback[F: Callable[..., object]](value: F | None) -> F | None:
    if value is not None and not callable(value):
        raise_invalid_parameter("callback", "a function or None", value)
    return value


def validate_learning_rate(value: object) -> float:
    if isinstance(value, str) and value in (*SCHEDULES[1:], "optimal"):
        raise ValueError(
            f"learning_rate is the step size, so it cannot be {value!r}. Pass a number, and "
            f"choose how it changes with an estimator's schedule: one of {SCHEDULES}."
        )
    return validate_float("learning_rate", value, is_positive=True)


def validate_sampling(value: object, row_count: int) -> Sampling:
    sampling = validate_choice("sampling", value, SAMPLINGS)
    if sampling != "in_order" and row_count > MAX_SHUFFLED_ROWS:
        raise ValueError(
            f"An epoch can shuffle at most {MAX_SHUFFLED_ROWS:,} rows, and X has {row_count:,}. "
            "Use partial_fit on chunks."
        )
    return sampling


def derive_seed(random_state: Seed) -> int:
    """Return the 64-bit number from which a run derives all its randomness."""
    if random_state is None:
        # As in scikit-learn, np.random.seed governs a run that has no seed of its own.
        return int(np.random.random() * 2**53)  # noqa: NPY002
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(8), "little")
    if not isinstance(random_state, int | np.integer) or random_state < 0:
        requirement = "None, an integer from 0, a Generator or a RandomState"
        raise_invalid_parameter("random_state", requirement, random_state)
    return int(random_state) % 2**64
