"""Exception classes, and warnings that are attributed to the caller's code."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from cgd._types import Array

# The second has the frame of an np.errstate decorator.
INTERNAL_DIRECTORIES = str(Path(__file__).parent), str(Path(np.__file__).parent / "_core")


class NotAvailableError(ValueError, AttributeError):
    """A figure that this fit does not define.

    It is also an AttributeError, so that tools that list a model's attributes skip the figure.
    """


class SeparationWarning(UserWarning):
    """Some columns predict some rows perfectly, so an unpenalized fit has no finite optimum."""


class DivergenceError(ArithmeticError):
    """The learning rate is too large for the data.

    Attributes
    ----------
    epoch : int
        The epoch, counted from 1, in which divergence was detected.
    suggested_rate : float
        A rate that is stable for a linear model on this data; for a network, one to try.
    loss_curve, coef_path, intercept_path
        The run so far. The paths are None unless `keep_path` was given.
    """

    epoch: int
    suggested_rate: float
    loss_curve: Array
    coef_path: Array | None = None
    intercept_path: Array | None = None


def create_divergence_error(
    message: str, epoch: int, suggested_rate: float, loss_curve: Array
) -> DivergenceError:
    error = DivergenceError(message)
    error.epoch, error.suggested_rate, error.loss_curve = epoch, suggested_rate, loss_curve
    return error


def emit_warning(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, skip_file_prefixes=INTERNAL_DIRECTORIES)


def format_list[T](items: Sequence[T], format_item: Callable[[T], str], max_count: int) -> str:
    listed, extra_count = ", ".join(map(format_item, items[:max_count])), len(items) - max_count
    return listed + f" and {extra_count:,} more" * (extra_count > 0)
