"""Portnoy and Koenker's reduction of a quantile regression to the rows near its fit.

The rows far above the fit are replaced by their mean, and so are those far below it. That can only
lower the pinball loss, and leaves it unchanged while all of them stay on their side.
"""

from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset, concatenate_datasets
from cgd._data.matrix import DenseMatrix
from cgd._losses import SQUARED_ERROR
from cgd._reductions.residuals import compute_residuals
from cgd._types import Array


class Aggregation(NamedTuple):
    dataset: Dataset
    sides: Array  # of each original row: 1, -1, or 0 if it is kept or has no weight

    def is_exact(self, coefficients: Array, backend: Backend, original: Dataset) -> bool:
        return bool((compute_residuals(coefficients, backend, original) * self.sides).min() >= 0)


def aggregate_rows(
    coefficients: Array, shift: Array | None, count: int, backend: Backend, dataset: Dataset
) -> Aggregation:
    """Keep about `count` rows. `coefficients` are in raw units."""
    residuals, weights = compute_residuals(coefficients, backend, dataset), dataset.get_weights()
    magnitudes = np.abs(residuals)
    if dataset.sample_weight is not None:
        magnitudes[weights == 0] = np.inf
    is_kept = magnitudes <= np.partition(magnitudes, count)[count]
    sides = np.sign(residuals).astype(np.int8) * (~is_kept & (weights > 0))
    y = dataset.targets if dataset.offset is None else dataset.targets - dataset.offset
    dataset = dataset._replace(y=y, offset=None, groups=())
    # With zero coefficients, the gradient of squared error sums the rows that have y = 1.
    indicators = np.array([sides > 0, sides < 0], np.float32).T
    zeros = np.zeros((2, dataset.column_count + 1))
    sums = backend.compute_loss_gradient(
        dataset.with_targets(indicators), SQUARED_ERROR, zeros, shift
    )[1]
    totals, parts = sums[:, -1], [dataset.take_rows(np.flatnonzero(is_kept))]
    if len(present := np.flatnonzero(totals)):
        means = sums[present, :-1] / totals[present, None] + (0 if shift is None else shift)
        # From the residuals, whose sum keeps more digits than that of y.
        targets = np.einsum("ik,i", indicators, weights * residuals)[present] / totals[present]
        targets += np.einsum("kj,j", means, coefficients[0, :-1]) + coefficients[0, -1]
        rows = Dataset(DenseMatrix(means), targets[:, None], None, len(means), dataset.schema)
        parts.insert(0, rows.with_weights(totals[present]))
    return Aggregation(concatenate_datasets(parts), sides)
