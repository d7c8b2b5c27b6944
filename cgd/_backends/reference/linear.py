"""h(x) = w · x + b, its loss and its gradient."""

from typing import Any

import numpy as np

from cgd._data.dataset import Dataset
from cgd._data.matrix import Matrix
from cgd._losses import Loss
from cgd._types import Array


def evaluate_linear(X: Any, coefficients: Array) -> Array:
    return X @ coefficients[:, :-1].T + coefficients[:, -1]


def differentiate_loss(X: Any, y: Any, s: Array, loss: Loss, raw: Array) -> tuple[Array, Array]:
    """Return E = Σ s loss(h, y), and -∇E, which is Σ s (y - h) [x, 1] for squared error."""
    losses, r = loss.compute_derivatives(raw, y)
    sr = s[:, None] * r
    return (s[:, None] * losses).sum(axis=0), np.column_stack([sr.T @ X, sr.sum(axis=0)])


@np.errstate(all="ignore")
def predict(X: Matrix, coefficients: Array) -> tuple[Array, bool]:
    h = evaluate_linear(X.array, coefficients)
    return h, bool(np.isfinite(h).all())


@np.errstate(all="ignore")
def compute_loss_gradient(
    dataset: Dataset,
    loss: Loss,
    coefficients: Array,
    shift: Array | None,
    curvatures: Array | None = None,
) -> tuple[Array, Array]:
    X = dataset.X.array if shift is None else dataset.X.shift_and_scale(shift, None)
    y, s = np.zeros(1) if dataset.y is None else dataset.y, dataset.get_weights()
    raw = dataset.add_offset(evaluate_linear(X, coefficients.astype(np.float64)))
    if curvatures is not None:
        curvatures[:] = loss.compute_curvatures(raw, y, s[:, None]).T
    return differentiate_loss(X, y, s, loss, raw)


def compute_loss(dataset: Dataset, loss: Loss, coefficients: Array) -> Array:
    return compute_loss_gradient(dataset, loss, coefficients, None)[0]
