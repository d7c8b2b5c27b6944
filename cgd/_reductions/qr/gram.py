"""A summary from the Cholesky factor of a Gram matrix, where that keeps enough digits."""

import math
from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.linalg.blas import dtrmm
lazy from scipy.linalg.lapack import dpocon, dpstrf

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis
from cgd._data.dataset import MIN_SQUARES, Dataset
from cgd._linalg import factorize_cholesky, run_interruptibly, solve_upper
from cgd._reductions.qr.summary import QRSummary, estimate_qr_error, update_qr_factor
from cgd._types import EPS, Array

MAX_CANCELLATION = 256  # of a sum of squares over its centered value
MAX_CENTERING_PASSES = 3
MIN_OUTPUT_BLOCK = 64
TARGET_BLOCK_ELEMENTS = 1 << 16


def check_range(dataset: Dataset, basis: Basis, squares: Array) -> None:
    """Raise if the sums of `squares` of [terms, y] overflowed or underflowed."""
    if not math.isfinite(squares.sum()):
        dataset.raise_nonfinite_error()
    if squares.min() < MIN_SQUARES and dataset.row_count > 1:
        squares = np.append(squares[: dataset.column_count], squares[basis.monomials.count :])
        dataset.check_underflow(np.flatnonzero(squares < MIN_SQUARES))


def compute_centered_gram(
    backend: Backend, dataset: Dataset, basis: Basis, is_centered: bool, gram: Array | None
) -> CenteredGram:
    """Make one pass, and more from closer to the means if subtracting them cancels digits.

    `gram` is the result of the first pass, if the caller has made it.
    """
    d, p, offsets = dataset.column_count, basis.monomials.count, None
    for attempt in range(1, MAX_CENTERING_PASSES + 1):
        if attempt == 1 and gram is not None:
            matrix, squares, sums, weight = split_gram(gram, p)
        else:
            matrix, squares, sums, weight = _compute_gram_rows(backend, dataset, basis, offsets)
        check_range(dataset, basis, squares)
        means, diagonal = subtract_means(matrix, squares, sums, is_centered / weight)
        is_cancelled = squares > MAX_CANCELLATION * diagonal
        if offsets is not None:
            means[:p] += offsets
        if attempt == MAX_CENTERING_PASSES or not np.count_nonzero(is_cancelled):
            break
        if is_cancelled[:d].any() or is_cancelled[p:].any():
            basis = basis.shift_center(means * is_cancelled)
        else:
            offsets = means[:p].copy()
    return CenteredGram(backend, dataset, basis, is_centered, means, matrix, diagonal, sums)


@dataclass
class CenteredGram:
    """Σ s (v - means)(v - means)ᵀ for v = [terms, y - center], except between outputs."""

    backend: Backend
    dataset: Dataset
    basis: Basis
    is_centered: bool
    means: Array
    matrix: Array  # the rows of the terms
    diagonal: Array
    sums: Array  # Σ s v

    def __post_init__(self) -> None:
        self.term_count = p = self.basis.monomials.count
        self.norms = np.sqrt(np.maximum(self.diagonal[:p], 0))
        self.scale = 1 / (self.norms + (self.norms == 0))

    def factorize(self, max_condition: float, l2: float, may_whiten: bool) -> QRSummary | None:
        """Return None if the norm of the inverse correlation matrix exceeds `max_condition`."""
        shape = self.matrix.shape
        summary = run_interruptibly(shape, self._factorize_directly, max_condition)
        summary = summary or run_interruptibly(shape, self._factorize_pivoted, max_condition, l2)
        return summary or (self._factorize_whitened(max_condition) if may_whiten else None)

    def _compute_correlations(self, shift: float = 0.0) -> Array:
        p = self.term_count
        matrix = self.matrix[:, :p] * self.scale
        matrix *= self.scale[:, None]
        matrix.reshape(-1)[:: p + 1] = 1 + shift  # a constant column is isolated, with norm zero
        return matrix.T

    def _scale_target_products(self) -> Array:
        return self.matrix[:, self.term_count :] * self.scale[:, None]

    def _factorize_directly(self, max_condition: float) -> QRSummary | None:
        factor, reciprocal_condition = factorize_cholesky(self._compute_correlations())
        if not reciprocal_condition * max_condition > 1:
            return None
        return self._create_summary(
            factor, solve_upper(factor, self._scale_target_products(), True)
        )

    def _factorize_pivoted(self, max_condition: float, l2: float) -> QRSummary | None:
        """For columns that are exactly dependent, or nearly so under a penalty."""
        p, error = self.term_count, estimate_qr_error(len(self.means))
        factor, order, rank, _ = dpstrf(self._compute_correlations(), tol=16 * p * EPS)
        factor, order = np.triu(factor[:rank]), order - 1
        reciprocal_condition = dpocon(factor[:, :rank], 1.0)[0]
        min_scale = self.scale[self.norms > 0].min(initial=np.inf)
        min_penalty = l2 * self.dataset.total_weight * min_scale**2
        if self.basis.scale is None and min_penalty * max_condition > p:
            error = math.sqrt(16 * p * EPS)  # the penalty dominates the discarded directions
        elif rank == p or reciprocal_condition * max_condition < 1:
            return None
        else:
            error *= 16 / math.sqrt(reciprocal_condition)
            if not self._verify_dependence(factor, order, error):
                return None
        projections = solve_upper(
            factor[:, :rank], self._scale_target_products()[order[:rank]], True
        )
        summary = self._create_summary(factor[:, np.argsort(order)], projections)
        # At full rank, undoing the pivoting destroys the triangular form.
        factor = update_qr_factor(summary.factor[:0], summary.factor, p)
        return summary._replace(factor=factor, relative_error=error)

    def _verify_dependence(self, factor: Array, order: Array, max_error: float) -> bool:
        """Return whether a combination of the discarded directions is zero in the rows too."""
        (rank, p), scale, weight = factor.shape, self.scale, self.dataset.total_weight
        combination = np.sin(np.arange(1.0, p - rank + 1) ** 2) + 2
        retained = -solve_upper(factor[:, :rank], factor[:, rank:] @ combination[:, None])
        null = np.zeros((1, p + 1))
        null[0, order] = np.append(retained, combination) * scale[order]
        null[0, p] = -null[0, :p] @ self.means[:p]
        (squares,), (sums,) = self.backend.compute_compensated_gradient(
            self.dataset.with_targets(None), self.basis, null, 0 * null
        )
        # The factor's own error leaves a residual that the retained terms can explain.
        gradient = ((sums[:p] - sums[p] * self.means[:p]) * scale)[order[:rank], None]
        explained = np.sum(solve_upper(factor[:, :rank], gradient, True) ** 2)
        explained += self.is_centered * sums[p] ** 2 / weight
        offsets = np.abs(self.means[:p])
        if self.basis.scale is None:
            offsets += np.abs(self.basis.center[:p])
        errors = 16 * estimate_qr_error(p) + EPS * math.sqrt(weight) * offsets * scale
        tolerance = np.sum((np.minimum(errors, max_error) * null[0, :p] / scale) ** 2)
        return bool(squares - explained <= tolerance + 1e-6 * squares)

    def _factorize_whitened(self, max_condition: float) -> QRSummary | None:
        """Shifted Cholesky QR: a first factor whitens the terms for a second Gram matrix."""
        p, shape = self.term_count, self.matrix.shape
        shifted_factor, reciprocal_condition = run_interruptibly(
            shape, factorize_cholesky, self._compute_correlations(16 * p * EPS)
        )
        if not reciprocal_condition > 0:
            return None
        shifted_factor = np.asfortranarray(shifted_factor / self.scale)
        matrix, squares, sums, weight = _compute_gram_rows(
            self.backend, self.dataset, self.basis, self.means[:p], shifted_factor
        )
        means, diagonal = subtract_means(matrix, squares, sums, self.is_centered / weight)
        whitened = replace(self, means=means, matrix=matrix, diagonal=diagonal)
        summary = run_interruptibly(shape, whitened._factorize_directly, max_condition)
        if summary:
            triangle = summary.factor[:p, :p]
            triangle[:] = run_interruptibly(shape, dtrmm, 1.0, triangle, shifted_factor)
            means[:p] = self.means[:p] + np.einsum("i,ij", means[:p], shifted_factor)
        return summary

    def _create_summary(self, scaled_factor: Array, projections: Array) -> QRSummary:
        (rank, p), width, dataset = scaled_factor.shape, len(self.means), self.dataset
        residual_squares = self.diagonal[p:] - np.add.reduce(projections * projections)
        factor = np.zeros((rank + 1, width), order="F")
        np.multiply(scaled_factor, self.norms, out=factor[:rank, :p])
        factor[:rank, p:] = projections
        factor[rank, p:] = np.sqrt(np.maximum(residual_squares, 0))
        counts = dataset.count_weighted_rows(), dataset.total_weight
        error = estimate_qr_error(width)
        summary = QRSummary(self.basis, self.is_centered, *counts, self.means, factor, error)
        return add_uncentered_statistics(summary, dataset, self.sums, self.diagonal)


def add_uncentered_statistics(
    summary: QRSummary, dataset: Dataset, sums: Array, squares: Array
) -> QRSummary:
    """`sums` and `squares` are Σ s v and Σ s v², for a summary without an intercept."""
    if summary.is_centered:
        return summary
    p, means = summary.term_count, sums / summary.total_weight
    centered = squares[p:] - sums[p:] * means[p:]
    if dataset.y is not None and (squares[p:] > MAX_CANCELLATION * centered).any():
        centered = compute_centered_squares(dataset.y, dataset.get_weights(), means[p:])
    return summary._replace(uncentered_means=means, target_sum_of_squares=centered)


def compute_centered_squares(y: Array, sample_weight: Array, means: Array) -> Array:
    """Return Σ s (y - mean)² of each output, or 0 where it is only the rounding error of y."""
    (squares, sums), step = np.zeros((2, len(means))), 1 + TARGET_BLOCK_ELEMENTS // len(means)
    for start in range(0, len(y), step):
        deviations = y[start : start + step] - means
        weighted = deviations * sample_weight[start : start + step, None]
        squares += np.einsum("ij,ij->j", weighted, deviations)
        sums += weighted.sum(axis=0)
    total_weight = sample_weight.sum()
    squares -= sums**2 / total_weight
    return squares * (squares > total_weight * (EPS * means) ** 2)


def split_gram(gram: Array, term_count: int) -> tuple[Array, Array, Array, float]:
    """See `_compute_gram_rows`."""
    return gram[:term_count, :-1], gram.diagonal()[:-1].copy(), gram[-1, :-1].copy(), gram[-1, -1]


def _compute_gram_rows(
    backend: Backend,
    dataset: Dataset,
    basis: Basis,
    offsets: Array | None,
    cholesky_factor: Array | None = None,
) -> tuple[Array, Array, Array, float]:
    """Return the terms' rows of the Gram matrix of [terms, y], its diagonal, Σ s v, and Σ s.

    Outputs are processed in blocks, so that time and memory are linear in their count.
    """
    d, p, output_count = dataset.column_count, basis.monomials.count, dataset.output_count
    step = max(MIN_OUTPUT_BLOCK, p // 16 if dataset.X.is_sparse else p)
    if output_count <= step:
        return split_gram(backend.compute_gram(dataset, basis, offsets, cholesky_factor), p)
    matrix, (squares, sums) = np.empty((p, p + output_count)), np.empty((2, p + output_count))
    for start in range(0, output_count, step):
        outputs = np.arange(start, min(start + step, output_count))
        block = dataset.with_targets(dataset.targets[:, start : start + step])
        block_basis = replace(basis, center=np.append(basis.center[:d], basis.center[d + outputs]))
        columns = np.append(np.arange(p), p + outputs)
        matrix[:, columns], squares[columns], sums[columns], weight = _compute_gram_rows(
            backend, block, block_basis, offsets, cholesky_factor
        )
    return matrix, squares, sums, weight


def subtract_means(
    matrix: Array, squares: Array, sums: Array, inverse_weight: float
) -> tuple[Array, Array]:
    """Center `matrix` in place, and return the means and the centered diagonal."""
    means = sums * inverse_weight
    matrix -= means[: len(matrix), None] * sums
    return means, squares - means * sums
