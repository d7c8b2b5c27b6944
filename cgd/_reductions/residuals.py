"""The statistics of a fit's residuals that robust losses need."""

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._types import Array

RESIDUAL_SAMPLE_ROWS = 1023
DROPPED_BITS = 43  # of the 52 in a significand


def compute_residuals(coefficients: Array, backend: Backend, dataset: Dataset) -> Array:
    predictions = dataset.add_offset(backend.predict(dataset.X, coefficients)[0])
    return np.subtract(dataset.targets, predictions, out=predictions)[:, 0]


def sample_residuals(coefficients: Array, backend: Backend, dataset: Dataset) -> Array:
    """Return those of evenly spread rows, each repeated in proportion to its weight."""
    sample = dataset.sample_rows(RESIDUAL_SAMPLE_ROWS)
    residuals = compute_residuals(coefficients, backend, sample)
    order = np.argsort(residuals)
    cumulative = np.cumsum(sample.get_weights()[order])
    positions = (np.arange(RESIDUAL_SAMPLE_ROWS) + 0.5) / RESIDUAL_SAMPLE_ROWS * cumulative[-1]
    return residuals[order[cumulative.searchsorted(positions * (1 - 1e-12))]]


def merge_samples(left: Array, right: Array) -> Array:
    return np.sort(np.append(left, right))[::2]


def compute_residual_histogram(coefficients: Array, backend: Backend, dataset: Dataset) -> Array:
    """Return the distinct residuals, rounded to 3 digits, and their weights, in two rows.

    Unlike a sample, this does not depend on the order or the partitioning of the rows.
    """
    bits = compute_residuals(coefficients, backend, dataset).view(np.int64)
    rounded = ((bits + (1 << DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS).view(np.float64)
    return _sum_by_value(rounded, dataset.sample_weight)


def merge_histograms(left: Array, right: Array) -> Array:
    return _sum_by_value(*np.hstack([left, right]))


def _sum_by_value(values: Array, weights: Array | None) -> Array:
    if weights is None:
        return np.array(np.unique(values, return_counts=True))
    distinct, indices = np.unique(values, return_inverse=True)
    return np.array([distinct, np.bincount(indices, weights)])


def sum_inliers(coefficients: Array, threshold: float, backend: Backend, dataset: Dataset) -> Array:
    """Return Σ s and Σ s (r / threshold)² over the rows with |r| ≤ threshold."""
    ratios = compute_residuals(coefficients, backend, dataset) / threshold
    ratios = np.square(ratios, out=ratios)
    ratios[is_outlier := ratios > 1] = 0
    if (weights := dataset.sample_weight) is None:
        return np.array([len(ratios) - np.count_nonzero(is_outlier), ratios.sum()])
    return np.array([np.einsum("i,i", weights, a, dtype=float) for a in (~is_outlier, ratios)])
