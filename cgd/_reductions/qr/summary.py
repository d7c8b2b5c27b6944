"""The sufficient statistics of least squares, with their merge and their change of basis."""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg.lapack import dtpmqrt, dtpqrt

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis, compute_power_of_two_scale
from cgd._reductions.qr.rounding import merge_rounding
from cgd._types import EPS, Array

INTERRUPT_WORK = 1 << 31  # multiply-adds between checks for KeyboardInterrupt
MAX_SCALE_RATIO = 32  # between a summary's basis and the ideal one, for a merge to keep it
MAX_CENTER_DISTANCE = 16  # from a column's mean, in standard deviations


class QRSummary(NamedTuple):
    basis: Basis
    is_centered: bool  # the model has an intercept
    row_count: int  # of positive weight
    total_weight: float
    means: Array  # of v = [terms, y - center]; zero unless centered
    # F with FᵀF = Σ s (v - means)(v - means)ᵀ, except between two outputs. It has at most
    # term_count + 1 rows. With that many it is upper triangular, and its last row holds each
    # output's residual norm.
    factor: Array
    relative_error: float  # of the factor's columns
    rounding_statistics: Array | None = None  # see measure_rounding
    log_weight_sum: float = 0.0  # over the rows of positive weight; NaN if unknown
    # Only without an intercept: the means of [terms, y], and each output's Σ s (y - mean)².
    uncentered_means: Array | None = None
    target_sum_of_squares: Array | None = None

    @property
    def term_count(self) -> int:
        return self.basis.monomials.count

    @property
    def fit_intercept(self) -> bool:
        """As for a LevelSummary."""
        return self.is_centered

    def compute_column_norms(self) -> Array:
        return np.sqrt(np.einsum("ij,ij->j", self.factor, self.factor))

    def compute_input_moments(self) -> tuple[Array, Array]:
        """Return each raw input's mean and standard deviation."""
        d, scale = self.basis.monomials.column_count, self.basis.input_scale
        deviation = self.compute_column_norms()[:d] / math.sqrt(self.total_weight)
        return self.basis.center[:d] + self.means[:d] / scale, deviation / scale


def estimate_qr_error(column_count: int) -> float:
    return 4 * EPS * math.sqrt(column_count)


def update_qr_factor(factor: Array, rows: Array, term_count: int) -> Array:
    """Return a factor of the rows of both arguments. `rows` is overwritten."""
    width, order = factor.shape[1], term_count + 1
    if len(factor) < order:
        rows = np.concatenate([factor, rows]) if len(factor) else rows
        if len(rows) < order:
            return rows
        factor = np.zeros((order, width), order="F")
    step = max(32, INTERRUPT_WORK // (order * width))
    for start in range(0, len(rows), step):
        factor = _update_triangle(factor, rows[start : start + step], may_overwrite=start > 0)
    return factor


def _update_triangle(factor: Array, rows: Array, may_overwrite: bool) -> Array:
    """Add `rows` to a triangular factor, in time that is linear in the output count."""
    p, panel = len(factor) - 1, 8 if len(factor) < 64 else 16
    if factor.shape[1] == p + 1:
        panel = min(panel, p + 1)
        return dtpqrt(0, panel, factor, rows, overwrite_a=may_overwrite, overwrite_b=True)[0]
    updated = np.zeros(factor.shape, order="F")
    updated[:p, :p], reflectors, block_factors, _ = dtpqrt(
        0, min(panel, p), factor[:p, :p], rows[:, :p], overwrite_b=True
    )
    updated[:p, p:], residuals, _ = dtpmqrt(
        0, reflectors, block_factors, factor[:p, p:], rows[:, p:], trans="T", overwrite_b=True
    )
    updated[p, p:] = np.sqrt(factor[p, p:] ** 2 + np.einsum("ij,ij->j", residuals, residuals))
    return updated


def merge_summaries(backend: Backend, a: QRSummary, b: QRSummary) -> QRSummary:
    basis = _choose_common_basis(a, b)
    a, b = change_basis(backend, a, basis), change_basis(backend, b, basis)
    weight, row_count = a.total_weight + b.total_weight, a.row_count + b.row_count
    a_fraction, b_fraction = a.total_weight / weight, b.total_weight / weight
    difference = b.means - a.means
    rows = np.empty((len(b.factor) + a.is_centered, len(difference)), order="F")
    rows[: len(b.factor)] = b.factor
    rows[len(b.factor) :] = math.sqrt(a.total_weight * b_fraction) * difference
    uncentered_means = squares = None
    if a.uncentered_means is not None and b.uncentered_means is not None:
        uncentered_means = a_fraction * a.uncentered_means + b_fraction * b.uncentered_means
        between = (b.uncentered_means - a.uncentered_means)[a.term_count :] ** 2
        squares = a.total_weight * b_fraction * between + a.target_sum_of_squares
        squares += b.target_sum_of_squares
    return QRSummary(
        basis,
        a.is_centered,
        row_count,
        weight,
        a.means + b_fraction * difference
        if b_fraction < 0.5
        else b.means - a_fraction * difference,
        update_qr_factor(a.factor, rows, a.term_count),
        math.hypot(a.relative_error, b.relative_error),
        merge_rounding(a.rounding_statistics, b.rounding_statistics, b.row_count / row_count),
        a.log_weight_sum + b.log_weight_sum,
        uncentered_means,
        squares,
    )


def _choose_common_basis(a: QRSummary, b: QRSummary) -> Basis:
    """Return the heavier summary's, unless the other's rows are so far that powers lose digits."""
    if b.total_weight > a.total_weight:
        a, b = b, a
    basis = a.basis
    if basis.scale is None or basis is b.basis:
        return basis
    (mean, a_deviation), (b_mean, b_deviation) = (s.compute_input_moments() for s in (a, b))
    fraction, difference = b.total_weight / (a.total_weight + b.total_weight), b_mean - mean
    mean = mean + fraction * difference
    variance = (1 - fraction) * (a_deviation**2 + fraction * difference**2)
    deviation = np.sqrt(variance + fraction * b_deviation**2)
    scale = np.where(deviation > 0, compute_power_of_two_scale(2 * deviation), basis.scale)
    is_near = np.abs(mean - basis.center[: len(mean)]) <= deviation / 2
    if (is_near & (scale / basis.scale + basis.scale / scale < MAX_SCALE_RATIO)).all():
        return basis
    return Basis(basis.monomials, np.concatenate([mean, basis.center[len(mean) :]]), scale)


def choose_recentered_basis(summary: QRSummary) -> Basis | None:
    """Return a basis that is centered at the means, or None if the summary's is close to them.

    Rows are read as differences from the center, so a distant one rounds them.
    """
    basis, distances = summary.basis, np.abs(summary.means) * math.sqrt(summary.total_weight)
    is_distant = distances > MAX_CENTER_DISTANCE * summary.compute_column_norms()
    if not np.count_nonzero(is_distant):
        return None
    recentered = basis.shift_center(summary.means * is_distant)
    return None if np.array_equal(recentered.center, basis.center) else recentered


def convert_values(
    backend: Backend, values: Array, constants: Array, source: Basis, target: Basis
) -> Array:
    """Convert weighted sums of rows [terms, y - center], whose weights total `constants`."""
    shift, monomials = source.center - target.center, target.monomials
    if source.scale is None or target.scale is None:
        return values + constants[:, None] * shift
    d, p = monomials.column_count, monomials.count
    # One row for each term and the constant; on values, the Taylor shift runs in reverse.
    terms = np.ascontiguousarray(np.vstack([values[:, :p].T, constants]))
    ratios = monomials.reduce_inputs(target.scale / source.scale, np.multiply)
    np.multiply(terms[:p], ratios[:, None], out=terms[:p], where=terms[:p] != 0)
    operations = np.ascontiguousarray(monomials.row_operations[::-1, [1, 0, 2]])
    backend.apply_row_operations(terms, np.zeros_like(terms), operations, shift[:d] * target.scale)
    return np.hstack([terms[:p].T, values[:, p:] + constants[:, None] * shift[d:]])


def change_basis(backend: Backend, summary: QRSummary, basis: Basis) -> QRSummary:
    source, monomials = summary.basis, basis.monomials
    if source is basis:
        return summary
    if source.scale is None or basis.scale is None:
        return summary._replace(basis=basis, means=summary.means + (source.center - basis.center))
    p, constants = monomials.count, np.append(np.zeros(len(summary.factor)), 1)
    values = convert_values(
        backend, np.vstack([summary.factor, summary.means]), constants, source, basis
    )
    ratios = monomials.reduce_inputs(basis.scale / source.scale, np.multiply)
    if (uncentered_means := summary.uncentered_means) is not None:  # their center is always zero
        uncentered_means = uncentered_means.copy()
        term_means = uncentered_means[:p]
        np.multiply(term_means, ratios, out=term_means, where=term_means != 0)
    return summary._replace(
        basis=basis,
        means=values[-1].copy(),
        factor=np.asfortranarray(values[:-1]),
        uncentered_means=uncentered_means,
    )


def convert_to_raw_powers(
    backend: Backend, basis: Basis, high: Array, low: Array | None = None
) -> tuple[Array, Array]:
    """Turn rows of coefficients of [terms, 1] into those of raw powers, both as high + low."""
    monomials, high = basis.monomials, np.array(high.T, order="C")
    low = np.zeros_like(high) if low is None else np.array(low.T, order="C")
    shifts = -basis.center[: monomials.column_count] * basis.input_scale
    backend.apply_row_operations(high, low, monomials.row_operations, shifts)
    if basis.scale is None:
        return high.T, low.T
    exponents = np.append(monomials.reduce_inputs(np.frexp(basis.scale)[1] - 1, np.add), [0])
    with np.errstate(over="ignore"):
        return np.ldexp(high.T, exponents), np.ldexp(low.T, exponents)
