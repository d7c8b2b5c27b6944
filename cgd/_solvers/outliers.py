"""Detection of the few extreme input values that would dominate their column's variance.

Their rows are excluded from the input scaling, and their sample weights are reduced so that the
gradient of each row is bounded.
"""

from typing import NamedTuple

import numpy as np

from cgd._data.dataset import Dataset
from cgd._data.transforms import AffineTransform
from cgd._reductions.moments import Moments
from cgd._types import Array

MAX_INLIER_VARIANCE_FRACTION = 0.1  # a column has outliers if its other values explain less
MIN_Z_SCORE = 8
MIN_STREAM_Z_SCORE = 20  # relative to the scaling of the previous chunks
MAX_ROW_FRACTION = 0.1  # a larger fraction is part of the distribution
STREAM_WINDOW_ROW_COUNT = 50
CLIPPED_Z_SCORE = 3  # an outlying row has the gradient norm of a row with this z-score
BLOCK_ELEMENT_COUNT = 1 << 21


class Outliers(NamedTuple):
    z_scores: Array | None = None  # for each row: the largest of its outlying values, or 0
    stream_fraction: float = 0.0  # the moving average of the fraction of outlying rows

    def exclude_rows(self, dataset: Dataset) -> Dataset:
        return dataset if self.z_scores is None else _multiply_weights(dataset, self.z_scores == 0)

    def reduce_weights(self, dataset: Dataset, is_regression: bool) -> Dataset:
        """A row's gradient is quadratic in its z-score in regression, and otherwise linear."""
        if self.z_scores is None:
            return dataset
        ratios = CLIPPED_Z_SCORE / np.maximum(self.z_scores, CLIPPED_Z_SCORE)
        return _multiply_weights(dataset, ratios**2 if is_regression else ratios)


def _multiply_weights(dataset: Dataset, factors: Array) -> Dataset:
    return dataset.with_weights(factors * dataset.get_weights())


def _get_max_outlier_count(value_count: Array | int) -> Array:
    return np.minimum(np.maximum(5, value_count // 100), value_count // 10)


def find_outliers(dataset: Dataset, moments: Moments) -> Outliers:
    """Compare the largest deviations from each column's median with its other deviations.

    Values equal to the median are not counted, so a rare indicator is not an outlier.
    """
    max_count, column_count = _get_max_outlier_count(dataset.row_count), dataset.column_count
    if not max_count:
        return Outliers()
    columns = np.arange(column_count)
    if moments.minimum is not None and moments.maximum is not None:
        max_squares = (
            np.maximum(moments.maximum - moments.mean, moments.mean - moments.minimum) ** 2
        )
        is_candidate = max_squares / dataset.row_count > 0.5 * moments.variance / max_count
        columns = np.flatnonzero(is_candidate[:column_count])
        if not len(columns):
            return Outliers()
    z_scores = np.zeros(dataset.row_count)
    medians = dataset.estimate_column_medians()[:column_count]
    block_count = -(-dataset.X.stored_count * len(columns) // column_count // BLOCK_ELEMENT_COUNT)
    for block in np.array_split(columns, max(1, block_count)):
        np.maximum.at(z_scores, *_score_deviations(*_compute_deviations(dataset, block, medians)))
    if not 0 < np.count_nonzero(z_scores) <= MAX_ROW_FRACTION * dataset.count_weighted_rows():
        return Outliers()
    return Outliers(z_scores)


def find_stream_outliers(
    dataset: Dataset, transform: AffineTransform, previous_row_count: int, previous_fraction: float
) -> Outliers:
    """Compare a chunk of any size with the `transform` of the previous chunks."""
    with np.errstate(all="ignore"):
        z_scores = dataset.X.compute_max_row_magnitudes(*transform)
    # A value at the root of the row count would double the variance of its column.
    z_scores[z_scores < max(MIN_STREAM_Z_SCORE, previous_row_count**0.5)] = 0
    if dataset.sample_weight is not None:
        z_scores[dataset.sample_weight == 0] = 0
    count, row_count = np.count_nonzero(z_scores), dataset.count_weighted_rows()
    window = max(row_count, STREAM_WINDOW_ROW_COUNT)
    fraction = float(previous_fraction * (1 - row_count / window) + count / window)
    return Outliers(z_scores if count and fraction <= MAX_ROW_FRACTION else None, fraction)


def _compute_deviations(dataset: Dataset, columns: Array, medians: Array) -> tuple[Array, ...]:
    """Return the row indices, column indices and squares of the nonzero deviations."""
    row_indices, column_indices, values = dataset.X.take_columns(columns).get_coordinates()
    medians = medians[columns]
    squares = (values - medians[column_indices]) ** 2
    is_counted = squares > 0
    if dataset.sample_weight is not None:
        is_counted &= dataset.sample_weight[row_indices] > 0
    return row_indices[is_counted], column_indices[is_counted], squares[is_counted]


def _score_deviations(rows: Array, columns: Array, squares: Array) -> tuple[Array, Array]:
    """Return the row index and the z-score of each outlying value."""
    counts, totals = np.bincount(columns), np.bincount(columns, squares)
    max_counts, max_squares = _get_max_outlier_count(counts), np.zeros(len(counts))
    np.maximum.at(max_squares, columns, squares)
    is_candidate = max_squares * max_counts > (1 - MAX_INLIER_VARIANCE_FRACTION) * totals
    order = np.flatnonzero(is_candidate[columns])
    order = order[np.lexsort((-squares[order], columns[order]))]
    rows, columns, squares = rows[order], columns[order], squares[order]
    is_trimmed = np.arange(len(order)) - np.searchsorted(columns, columns) < max_counts[columns]
    inlier_totals = np.bincount(columns, squares * ~is_trimmed)[columns]
    z_scores = np.sqrt(squares) / np.sqrt(inlier_totals / (counts - max_counts)[columns])
    is_outlier = is_trimmed & (z_scores > MIN_Z_SCORE)
    is_outlier &= inlier_totals < MAX_INLIER_VARIANCE_FRACTION * totals[columns]
    return rows[is_outlier], z_scores[is_outlier]
