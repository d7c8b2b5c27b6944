"""Weighted sums and squares of each column about an origin."""

import numpy as np

from cgd._data.matrix import Matrix
from cgd._types import Array


@np.errstate(all="ignore")
def compute_moments(X: Matrix, sample_weight: Array | None, origin: Array) -> Array:
    s = np.ones(X.row_count) if sample_weight is None else sample_weight.astype(np.float64)
    if not X.is_sparse:
        u = X.to_dense() - origin
        extremes = u[s > 0].min(axis=0), u[s > 0].max(axis=0)
        return np.array([s @ u, s @ u**2, *extremes, s @ (X.to_dense() != 0)])
    rows, columns, values = X.get_coordinates()
    s, u = s[rows], values - origin[columns]
    terms = s * u, s * u**2, s, s > 0, s * (values != 0)
    sums = [np.bincount(columns, v, X.column_count) for v in terms]
    return np.array(sums, np.float64)
