"""Gradient descent on a user's function."""

from collections.abc import Callable

import numpy as np

from cgd import _validation as validation
from cgd._data.arrays import read_parameter
from cgd._exceptions import DivergenceError, create_divergence_error
from cgd._solvers.sgd import MAX_PATH_VALUES
from cgd._types import Array, Data

MAX_STEP_GROWTH = 1e6


def minimize(
    grad: Callable[[Array], Data], start: Data, *, learning_rate: float, steps: int
) -> Array:
    """Apply v ← v − η grad(v), and return the path, of shape (steps + 1, *start.shape).

    A path that leaves the finite numbers, or whose last step is over a million times its first
    and than the starting point, raises `DivergenceError`, with the path in `coef_path`.
    """
    rate = validation.validate_learning_rate(learning_rate)
    steps = validation.validate_integer("steps", steps, 0)
    if not callable(grad):
        validation.raise_invalid_parameter("grad", "a function", grad)
    start = read_parameter(start, "start")
    if (steps + 1) * start.size > MAX_PATH_VALUES:
        validation.raise_invalid_parameter(
            "steps", f"small enough to store at most {MAX_PATH_VALUES:,} numbers", steps
        )
    path = np.empty((steps + 1, *start.shape), start.dtype)
    path[0] = start
    with np.errstate(over="ignore", invalid="ignore"):
        for i in range(steps):
            gradient = np.asarray(grad(path[i].copy()))
            if gradient.shape != start.shape:
                raise ValueError(
                    f"grad returned shape {gradient.shape} for a point of shape {start.shape}."
                )
            if i == 0 and not np.isfinite(gradient).all():
                raise ValueError("grad returned NaN or infinity at the starting point.")
            path[i + 1] = path[i] - rate * gradient
            if not np.isfinite(path[i + 1]).all():
                raise _create_path_error(path[: i + 2], rate)
    if steps > 1:
        step_sizes = np.abs(np.diff(path, axis=0)).reshape(steps, -1).max(axis=1, initial=0)
        # Leaving a saddle also lengthens the steps, but without oscillating.
        is_oscillating = np.sum(np.sign(path[-1] - path[-2]) * (path[-2] - path[-3])) < 0
        if (
            is_oscillating
            and step_sizes[-1] == step_sizes.max()
            and step_sizes[-1] / MAX_STEP_GROWTH > max(step_sizes[0], np.abs(start).max())
        ):
            raise _create_path_error(path, rate)
    return path


def _create_path_error(path: Array, rate: float) -> DivergenceError:
    message = (
        f"Descent had diverged by step {len(path) - 1}: learning_rate={rate:g} is too large for "
        f"this function. Try learning_rate={rate / 10:g}."
    )
    error = create_divergence_error(message, len(path) - 1, rate / 10, np.empty(0))
    error.coef_path = path
    return error
