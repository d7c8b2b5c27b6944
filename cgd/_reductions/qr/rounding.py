"""The rounding error of inputs that were stored with less precision than float64."""

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._types import EPS, Array

SAMPLE_ELEMENT_COUNT = 1 << 13
MIN_SAMPLE_ROW_COUNT = 32
# A column's magnitude is limited to this multiple of its geometric mean, since the rounding error
# of an outlying row does not affect the other rows.
MAX_MAGNITUDE_RATIO = 1000
# A column with no nonzero sampled value is assumed to be rounded, with no limit on its magnitude.
PRIOR_STATISTICS = 1e-9 * np.array([[1], [0], [128]])


def measure_rounding(backend: Backend, dataset: Dataset) -> Array | None:
    """Return additive statistics of the nonzero values, or None if all columns are float64.

    The shape is (3, column_count): the count, the sum of squared epsilons, and the sum of log2 |x|.
    A column has epsilon 0 if its sampled values are exact: each is an integer in the contiguous
    range of its type, or leaves the last bit of the significand unused.
    """
    X, shortcuts, counts = dataset.X, backend.get_shortcuts(), None
    if (dataset.rounding_epsilon is None and X.dtype.itemsize == 8) or not X.stored_count:
        return None
    epsilon = dataset.get_rounding_epsilon()
    if shortcuts and dataset.rounding_epsilon is None and not X.is_sparse:
        counts = shortcuts.measure_float32_rounding(dataset, MIN_SAMPLE_ROW_COUNT)
    statistics, sample_size = counts or _count_rounded_values(dataset, epsilon)
    is_rounded = (statistics[1] > 0) | (statistics[0] == 0)
    statistics += PRIOR_STATISTICS
    statistics[1] = statistics[0] * is_rounded * (epsilon**2 * (epsilon > EPS))
    return statistics * (dataset.count_weighted_rows() / sample_size)


@np.errstate(all="ignore")
def _count_rounded_values(dataset: Dataset, epsilon: Array | float) -> tuple[Array, int]:
    """Return a sample's nonzero counts, rounded counts and exponent sums, and its size."""
    X = dataset.X
    row_count = SAMPLE_ELEMENT_COUNT * X.row_count // X.stored_count if X.is_sparse else 0
    sample = X.take_rows(dataset.sample_row_indices(max(MIN_SAMPLE_ROW_COUNT, row_count)))
    _, columns, values = sample.get_coordinates()
    epsilons = np.broadcast_to(epsilon, X.column_count)[columns]
    significands, exponents = np.frexp(values)
    significands /= epsilons
    is_rounded = significands != np.rint(significands)
    is_rounded &= (values != np.rint(values)) | (np.abs(values) > 2 / epsilons)
    features = values != 0, is_rounded, exponents
    counts = np.array([np.bincount(columns, f, X.column_count) for f in features], float)
    return counts, sample.row_count


def merge_rounding(a: Array | None, b: Array | None, b_fraction: float) -> Array | None:
    """Add two results of `measure_rounding`; `b_fraction` is b's fraction of the rows."""
    if a is not None and b is not None:
        return a + b
    statistics, fraction = (a, 1 - b_fraction) if b is None else (b, b_fraction)
    return None if statistics is None else statistics / [[fraction], [1], [fraction]]


def estimate_rounding_errors(statistics: Array, magnitudes: Array) -> Array:
    """Return a bound on each column's RMS rounding error, given its RMS value `magnitudes`."""
    _, squared_epsilons, exponents = statistics / statistics[0]
    limits = MAX_MAGNITUDE_RATIO * np.exp2(exponents)
    return np.sqrt(squared_epsilons) * np.minimum(magnitudes, limits)
