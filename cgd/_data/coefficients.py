"""Conversion between the users' coef and intercept and one array with the intercept last."""

import numpy as np

from cgd._data.arrays import read_parameter
from cgd._data.dataset import Dataset
from cgd._data.encoding import Encoding
from cgd._data.matrix import Matrix
from cgd._types import Array, Data


def choose_dtype(X: Matrix, coef: Array | None = None) -> type:
    """Return float32 only if all inputs are. Sparse sums are scattered, so they need float64."""
    is_float32 = X.dtype.itemsize == 4 and (coef is None or coef.itemsize == 4)
    return np.float32 if is_float32 and not X.is_sparse else np.float64


def pack_coefficients(dataset: Dataset, coef: Data, intercept: Data, prefix: str = "") -> Array:
    """Return shape (output_count, column_count + 1). Errors prepend `prefix` to names."""
    d, k = dataset.column_count, dataset.output_count
    if coef is not None:
        shapes = [(*dataset.schema.target_shape, d)] + [(1, d), (d,)] * (k == 1)
        coef = read_parameter(coef, f"{prefix}coef", *shapes, *[()] * (k == d == 1))
    coefficients: Array = np.zeros((k, d + 1), choose_dtype(dataset.X, coef))
    if coef is not None:
        coefficients[:, :-1] = coef
    if intercept is not None:
        coefficients[:, -1] = read_parameter(intercept, f"{prefix}intercept", (k,), ())
    return coefficients


def unpack_coefficients(
    coefficients: Array, target_shape: tuple[int, ...]
) -> tuple[Array, Array | float]:
    """Return views of coef and intercept; for a 1-D y, the intercept is a float."""
    if target_shape:
        return coefficients[:, :-1], coefficients[:, -1]
    return coefficients[0, :-1], float(coefficients[0, -1])


def order_for_users(coefficients: Array, encoding: Encoding | None) -> Array:
    """Return a copy with the last axis in the order of `coef_`, and the intercept still last."""
    if encoding is None or not encoding.level_count:
        return coefficients.copy()
    return coefficients.take(
        np.append(encoding.get_public_order(coefficients.shape[-1] - 1), -1), -1
    )


def order_for_model(coefficients: Array, encoding: Encoding | None) -> Array:
    """The inverse of `order_for_users`."""
    if encoding is None or not encoding.level_count:
        return coefficients
    width = coefficients.shape[-1] + (not encoding.numeric_indices)
    result = np.zeros((*coefficients.shape[:-1], width), coefficients.dtype)
    result[..., np.append(encoding.get_public_order(width - 1), -1)] = coefficients
    return result
