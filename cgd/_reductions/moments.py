"""Each column's weighted mean and variance."""

import math
from dataclasses import dataclass

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import MIN_SQUARES, Dataset
from cgd._data.matrix import DenseMatrix
from cgd._penalties import ColumnStatistics
from cgd._types import EPS, Array

MAX_CANCELLATION = 1e8  # of the mean square over the variance, beyond which the pass is repeated
DENSE_COLUMN_THRESHOLD = 0.5  # the density above which a sparse column is centered


@dataclass(frozen=True, slots=True)
class Moments:
    """Of the columns of [X y]."""

    row_count: int
    stored_count: int
    total_weight: float
    mean: Array
    variance: Array
    minimum: Array | None  # only for dense matrices
    maximum: Array | None
    column_density: Array | None  # only for sparse ones: the fraction of weight that stores each
    nonzero_fraction: Array | None = None  # of the weight

    def get_column_density(self) -> Array:
        """Return a value for each column of X, or one for all."""
        return np.ones(1) if self.column_density is None else self.column_density

    def compute_mean_squares(self, is_centered: bool) -> Array:
        return self.variance if is_centered else self.variance + self.mean**2

    def get_statistics(self, column_count: int) -> ColumnStatistics:
        columns, nonzero = slice(column_count), self.nonzero_fraction
        nonzero = self.get_column_density() if nonzero is None else nonzero
        return self.mean[columns], self.variance[columns], nonzero[columns]

    def merge(self, other: Moments) -> Moments:
        total_weight = self.total_weight + other.total_weight
        fraction, difference = other.total_weight / total_weight, other.mean - self.mean
        shift = fraction * difference
        mean = self.mean + shift
        variance = (1 - fraction) * (self.variance + shift * difference) + fraction * other.variance
        variance[np.sqrt(variance) <= 2 * EPS * np.abs(mean)] = 0
        minimum = maximum = density = None
        if self.minimum is None or other.minimum is None:
            density = (1 - fraction) * self.get_column_density()
            density = density + fraction * other.get_column_density()
        elif self.maximum is not None and other.maximum is not None:
            minimum = np.minimum(self.minimum, other.minimum)
            maximum = np.maximum(self.maximum, other.maximum)
        counts = self.row_count + other.row_count, self.stored_count + other.stored_count
        nonzero = None
        if self.nonzero_fraction is not None and other.nonzero_fraction is not None:
            nonzero = (1 - fraction) * self.nonzero_fraction + fraction * other.nonzero_fraction
        return Moments(*counts, total_weight, mean, variance, minimum, maximum, density, nonzero)


class MomentsReduction:
    def compute_partial(self, backend: Backend, dataset: Dataset) -> Moments:
        return compute_moments(backend, dataset)

    def merge_partials(self, backend: Backend, left: Moments, right: Moments) -> Moments:
        return left.merge(right)


@np.errstate(all="ignore")
def compute_moments(backend: Backend, dataset: Dataset, origin: Array | None = None) -> Moments:
    """Make one pass about `origin`, and another if that is too far from the mean to keep digits."""
    origin = dataset.estimate_column_medians() if origin is None else origin
    weight, has_one_row = dataset.total_weight, dataset.row_count == 1
    for _ in range(2):
        sums, density = _sum_deviations(backend, dataset, origin)
        offset, mean_square = sums[0] / weight, sums[1] / weight
        if not math.isfinite(np.add.reduce(mean_square)):
            dataset.raise_nonfinite_error()
        variance, mean = mean_square - offset * offset, origin + offset
        minimum, maximum = sums[2:4] + origin if density is None else (None, None)
        if has_one_row or not np.count_nonzero(mean_square > MAX_CANCELLATION * variance):
            break
        origin = mean
    is_constant = mean_square < MIN_SQUARES
    if density is not None:
        is_constant[: dataset.column_count] &= density > 0
    if not has_one_row and np.count_nonzero(is_constant):
        dataset.check_underflow(np.flatnonzero(is_constant))
    # A variance within the rounding error of the mean is zero.
    variance[... if has_one_row else variance <= (2 * EPS * mean) ** 2] = 0
    counts = dataset.row_count, dataset.X.stored_count
    return Moments(*counts, weight, mean, variance, minimum, maximum, density, sums[4] / weight)


def _sum_deviations(
    backend: Backend, dataset: Dataset, origin: Array
) -> tuple[Array, Array | None]:
    """Return Backend.compute_moments of [X y] with implicit zeros counted, and the densities."""
    d, weights, density = dataset.column_count, dataset.sample_weight, None
    sums = backend.compute_moments(dataset.X, weights, origin[:d])
    if dataset.X.is_sparse:
        is_full = sums[3] == dataset.count_weighted_rows()
        zero_weight = np.where(is_full, 0, dataset.total_weight - sums[2])
        density = sums[2] / dataset.total_weight
        sums[0] -= zero_weight * origin[:d]
        sums[1] += zero_weight * origin[:d] * origin[:d]  # the square alone may overflow
    if dataset.y is not None:
        target_sums = backend.compute_moments(DenseMatrix(dataset.y), weights, origin[d:])
        sums = np.concatenate([sums, target_sums], axis=1)
    return sums, density


def extend_moments(previous: Moments | None, backend: Backend, dataset: Dataset) -> Moments:
    if previous is None:
        return compute_moments(backend, dataset)
    origin = previous.mean
    if dataset.X.is_sparse:
        origin = origin.copy()
        origin[: dataset.column_count] *= previous.get_column_density() > DENSE_COLUMN_THRESHOLD
    return previous.merge(compute_moments(backend, dataset, origin))
