"""The predictions of a linear model on terms and levels."""

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis
from cgd._data.dataset import Dataset
from cgd._types import Array


def predict_linear(
    backend: Backend,
    dataset: Dataset,
    coefficients: Array,
    basis: Basis | None = None,
    power: int = 1,
) -> Array:
    """`coefficients` act on the terms of `basis`, or without one on the columns, and on levels.

    An unknown level gets the mean of the others, whose weights are raised to `power`.
    """
    X, encoding = dataset.X, dataset.schema.encoding
    if encoding and X.level_count > encoding.level_count:
        means = encoding.average_levels(coefficients[:, -1 - encoding.level_count : -1], power)
        coefficients = np.hstack([coefficients[:, :-1], means, coefficients[:, -1:]])
    if basis is None:
        if coefficients.itemsize < X.dtype.itemsize:
            coefficients = coefficients.astype(np.float64)
        predictions, is_finite = backend.predict(X, coefficients)
    elif X.level_count:
        (numeric, levels), p = dataset.split_levels(), basis.monomials.count
        terms = np.hstack([coefficients[:, :p], np.zeros((len(coefficients), 1))])
        predictions, is_finite = backend.predict_terms(numeric, basis, terms)
        predictions += backend.predict(levels, np.ascontiguousarray(coefficients[:, p:]))[0]
    else:
        predictions, is_finite = backend.predict_terms(dataset, basis, coefficients)
    if not is_finite:
        dataset.raise_nonfinite_error()
    return predictions


def sum_squared_residuals(
    coefficients: Array, basis: Basis | None, backend: Backend, dataset: Dataset
) -> Array:
    total = np.zeros(len(coefficients))
    for rows in dataset.X.iterate_blocks():
        block = dataset.take_rows(rows)
        residuals = block.targets - predict_linear(backend, block, coefficients, basis)
        total += np.einsum("i,ik,ik->k", block.get_weights(), residuals, residuals)
    return total
