"""The error of a linear model, and its gradient, each in one pass over the rows."""

import math

import numpy as np

from cgd._backends import get_backend
from cgd._backends.protocol import Backend
from cgd._data.coefficients import pack_coefficients, unpack_coefficients
from cgd._data.reading import validate_dataset
from cgd._losses import SQUARED_ERROR
from cgd._types import Array, BackendName, Data


def _evaluate(
    X: Data,
    y: Data,
    coef: Data,
    intercept: Data,
    weights: Data,
    backend: Backend,
    needs_gradient: bool,
) -> tuple[float, float, Array, bool]:
    """Return E, Σ s, the gradient of E if it is needed, and whether y is 1-D."""
    if (shortcuts := backend.get_shortcuts()) and (
        result := shortcuts.evaluate_plain_arrays(X, y, coef, intercept, weights, needs_gradient)
    ):
        return *result, y.ndim == 1
    dataset = validate_dataset(X, y, weights, accepts_1d=True)
    coefficients = pack_coefficients(dataset, coef, intercept)
    if needs_gradient:
        losses, values = backend.compute_loss_gradient(dataset, SQUARED_ERROR, coefficients, None)
        if not np.abs(values).max() <= np.finfo(coefficients.dtype).max:
            dataset.raise_nonfinite_error()
        values = np.negative(values, dtype=coefficients.dtype)
    else:
        losses = values = backend.compute_loss(dataset, SQUARED_ERROR, coefficients)
    if not math.isfinite(error := float(losses.sum())) and not needs_gradient:
        dataset.raise_nonfinite_error()
    return error, dataset.total_weight, values, not dataset.schema.target_shape


def sum_squared_error(
    X: Data,
    y: Data,
    coef: Data,
    intercept: Data = 0.0,
    *,
    sample_weight: Data = None,
    n_jobs: int | None = None,
    backend: BackendName = "auto",
) -> float:
    """E = Σ ½ s ‖y − (coef · x + intercept)‖², summed over the rows.

    Parameters
    ----------
    X : (n, d) table, or (n,) for one feature
    y : (n,) or (n, k)
    coef : (d,) or (k, d)
    intercept : number or (k,)
    sample_weight : (n,), optional
        The weights s; 1 by default.
    n_jobs : int, optional
        Threads. None uses the cores that the process may use. The result does not depend on it.
    backend : {"auto", "cython", "numpy"}
    """
    return _evaluate(X, y, coef, intercept, sample_weight, get_backend(backend, n_jobs), False)[0]


def quadratic_cost(
    X: Data,
    y: Data,
    coef: Data,
    intercept: Data = 0.0,
    *,
    sample_weight: Data = None,
    n_jobs: int | None = None,
    backend: BackendName = "auto",
) -> float:
    """C = E / Σ s, half the mean squared error. The arguments are `sum_squared_error`'s."""
    result = _evaluate(X, y, coef, intercept, sample_weight, get_backend(backend, n_jobs), False)
    return result[0] / result[1]


def gradient(
    X: Data,
    y: Data,
    coef: Data,
    intercept: Data = 0.0,
    *,
    sample_weight: Data = None,
    n_jobs: int | None = None,
    backend: BackendName = "auto",
) -> tuple[Array, Array | float]:
    """(∂E/∂coef, ∂E/∂intercept) = −Σ s (y − h(x)) (x, 1). Arguments are `sum_squared_error`'s."""
    kernels = get_backend(backend, n_jobs)
    _, _, values, is_target_1d = _evaluate(X, y, coef, intercept, sample_weight, kernels, True)
    return unpack_coefficients(values, () if is_target_1d else values.shape[:1])
