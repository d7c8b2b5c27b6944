"""Approximate inverse Hessians of increasing cost, with eigenvalue bounds that hold for all rows.

The sequence is the diagonal, Gram matrices of growing samples, then a QR factorization.
"""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis, create_monomials
from cgd._data.dataset import Dataset
from cgd._linalg import add_to_diagonal, compute_inverse_sqrt, factorize_cholesky, solve_cholesky
from cgd._reductions.moments import DENSE_COLUMN_THRESHOLD
from cgd._solvers.objective import LinearObjective
from cgd._solvers.whitening import Whitening
from cgd._types import Array

MAX_COLUMNS = 4096  # for a Gram matrix
MAX_BLOCK_COLUMNS = 512  # for a QR factorization of some of the columns
MIN_SAMPLE_ROWS = 4096
BLOCK_ELEMENTS = 1 << 20
NEGLIGIBLE_WORK = 1 << 22  # in elements read
# Larger, because only data that a Gram matrix cannot resolve incurs it.
NEGLIGIBLE_QR_WORK = 1 << 28
TYPICAL_PASS_COUNT = 16  # the cost of a poor sample, and so the budget for using all rows
RIDGE = 1e-10  # keeps dependent columns from amplifying rounding errors


@dataclass
class NullSpaceProbe:
    """A random vector in the span of the directions where the ridge exceeds the Gram matrix.

    Its curvature on all rows is above rounding error if that of any such direction is.
    """

    direction: Array  # (1, column_count)
    fallback_eigenvalue: float  # the bound that holds if the directions are not null
    previous_ratio: float = np.inf


class Preconditioner:
    """Acts on the coefficients of centered columns, which the intercept does not interact with.

    `min_eigenvalue` is a lower bound on the eigenvalues of the preconditioned Hessian of all rows,
    outside its numerical null space, or 0 if none is known. `max_amplification` estimates the norm
    of the inverse Hessian of the standardized columns. Both are provisional while `probe` is set.
    """

    def __init__(self, objective: LinearObjective) -> None:
        self.objective, self.moments, self.mean = objective, objective.moments, objective.mean
        moments, variance, l2 = objective.moments, objective.variance, objective.penalty.l2
        self.scale = compute_inverse_sqrt(variance + l2) * (variance > 0)
        self.diagonal = self.scale**2
        self.min_penalty = l2 * self.diagonal.min(initial=1 / (l2 or 1), where=self.scale > 0)
        if l2 and len(variance) > moments.row_count:
            # Most eigenvalues of wide data equal l2, and diagonal scaling would disperse them.
            self.diagonal = self.scale / np.sqrt(l2)
        self.min_eigenvalue = l2 * self.diagonal.min(initial=1 / (l2 or 1), where=self.scale > 0)
        self.max_amplification = 1 / max(self.min_penalty, 1e-300)
        self.factor: Array | None = None
        self.whitening: Whitening | None = None
        self.probe: NullSpaceProbe | None = None
        self.sample_row_count = 0
        self.is_exact = self.has_checked_rows = False

    @property
    def is_diagonal(self) -> bool:
        return self.factor is None and self.whitening is None

    def apply(self, gradient: Array) -> None:
        """Overwrite `gradient`, shape (output_count, column_count), with the product."""
        if self.factor is not None:
            gradient[:] = solve_cholesky(self.factor, (gradient * self.scale).T).T * self.scale
        elif self.whitening:
            self.whitening.apply(gradient)
        else:
            gradient *= self.diagonal

    def get_inlier_fractions(self) -> Array | float:
        """Return each column's standard deviation without outlying rows, over that with them."""
        if self.whitening is None or self.whitening.outlier_filter is None:
            return 1.0
        return self.scale * compute_inverse_sqrt(self.whitening.scale**2)

    def improve(self, pass_count: int) -> bool:
        """Move to the next approximation, if that costs no more than `pass_count` passes."""
        if self.is_exact:
            return False
        if self.sample_row_count == self.moments.row_count:
            return self.min_eigenvalue < 1e-4 and self._factorize_all_columns(pass_count)
        if self._enlarge_sample(pass_count):
            return True
        return pass_count > 1 and self.factor is None and self._separate_rows_and_dense_columns()

    def isolate_columns(self, directions: Array) -> bool:
        """Add the columns that dominate these directions of low curvature to the QR block."""
        if self.factor is not None or self.is_exact:
            return False
        whitening = self.whitening or Whitening(self.objective, np.sqrt(self.diagonal))
        sizes = np.abs(directions) * compute_inverse_sqrt(whitening.scale**2)
        is_dominant = (sizes > 0.01 * sizes.max(axis=1, keepdims=True)).any(axis=0)
        return self._extend_block(whitening, np.flatnonzero(is_dominant))

    def _extend_block(self, whitening: Whitening, indices: Array) -> bool:
        indices = np.union1d(whitening.block_indices, indices)
        if not max(1, len(whitening.block_indices)) < len(indices) <= MAX_BLOCK_COLUMNS:
            return False
        whitening.factorize_block(indices)
        self._use_whitening(whitening)
        return True

    def _use_whitening(self, whitening: Whitening) -> None:
        self.whitening, self.factor, self.probe = whitening, None, None
        # In standardized columns, the preconditioner is at most its trace, and the Hessian at
        # least the penalty.
        self.min_eigenvalue = self.min_penalty / (2 * len(self.scale))

    def _separate_rows_and_dense_columns(self) -> bool:
        if self.has_checked_rows or self.min_eigenvalue > 1e-4:
            return False
        self.has_checked_rows = True
        whitening = Whitening(self.objective, self.scale)
        if has_outliers := whitening.separate_outliers():
            block_indices = self.whitening.block_indices if self.whitening else np.zeros(0, int)
            if not self._extend_block(whitening, block_indices):
                self._use_whitening(whitening)
        if self.moments.column_density is None:
            return has_outliers
        is_dense = (self.moments.column_density > DENSE_COLUMN_THRESHOLD) & (self.scale > 0)
        return self._extend_block(whitening, np.flatnonzero(is_dense)) or has_outliers

    def _factorize_all_columns(self, pass_count: int) -> bool:
        indices = np.flatnonzero(self.scale)
        work = self.moments.row_count * len(indices) ** 2 / 10 + len(indices) ** 3 / 5
        if work > max(NEGLIGIBLE_QR_WORK, pass_count * self.moments.stored_count):
            return False
        whitening = Whitening(self.objective, self.scale)
        has_outliers = whitening.separate_outliers()  # or their norms would decide the rank
        whitening.factorize_block(indices)
        self._use_whitening(whitening)
        self.is_exact, self.min_eigenvalue = True, 0.25
        amplification = float(np.square(whitening.block_transform).sum())
        self.max_amplification = np.inf if has_outliers else amplification
        return True

    def _enlarge_sample(self, pass_count: int) -> bool:
        row_count, d = self.moments.row_count, len(self.mean)
        requested = max(
            MIN_SAMPLE_ROWS * self.objective.executor.partition_count,
            8 * d,
            4 * self.sample_row_count,
        )
        uses_all_rows = 3 * requested >= row_count or (
            self.sample_row_count and self._is_within_budget(row_count, TYPICAL_PASS_COUNT)
        )
        if self.sample_row_count == row_count or not self._is_within_budget(
            row_count if uses_all_rows else requested, pass_count
        ):
            return False
        self.sample_row_count = row_count if uses_all_rows else requested
        matrix, weight_fraction = self._compute_sample_hessian(self.sample_row_count / row_count)
        # Every true diagonal entry is 1, so heavy tails and rare values show where a sample fails.
        diagonal = np.einsum("jj->j", matrix)
        is_undersampled = diagonal < 0.25
        has_replaced_diagonal = is_undersampled[self.scale > 0].any()
        if has_replaced_diagonal and self._enlarge_sample(max(pass_count, TYPICAL_PASS_COUNT)):
            return True
        diagonal[is_undersampled] = 1
        ridge = self._factorize(matrix)
        direction, min_eigenvalue = self._run_inverse_iteration(ridge)
        # The Hessian of all rows is at least `weight_fraction` times that of the sample, so only
        # the ridge and the replaced diagonal can overstate the curvature in some direction.
        fraction = self.min_penalty / (self.min_penalty + ridge + has_replaced_diagonal)
        self.probe = None
        if not has_replaced_diagonal and min_eigenvalue > 10 * ridge:
            fraction = 1
        elif not has_replaced_diagonal and fraction < 1e-3:
            self.probe = NullSpaceProbe(direction, weight_fraction * fraction)
            fraction = 1
        self.min_eigenvalue = weight_fraction * fraction / 2
        self.max_amplification = 1 / max(min_eigenvalue * self.min_eigenvalue, 1e-300)
        return True

    def _run_inverse_iteration(self, ridge: float) -> tuple[Array, float]:
        """Return a random direction of low curvature, and an estimate of the minimum eigenvalue.

        LAPACK's condition estimator can overlook such directions in a matrix with block structure.
        """
        assert self.factor is not None
        is_varying = (self.scale > 0)[:, None]
        vector, growth = _create_random_vector(len(is_varying)), 0.0
        for iteration in range(4):
            vector = solve_cholesky(self.factor, vector * is_varying)
            growth = max(float(np.abs(vector).max()), 1e-3)
            vector /= growth
            if iteration and growth * ridge < 1e-4:
                break
        return vector.T * self.scale, 1 / growth

    def update_probe(self, ratio: float, product: Array) -> bool:
        """Take pᵀHp divided by its rounding error, and Hp, for the probe's direction p.

        Return whether this lowered `min_eigenvalue`.
        """
        assert self.probe is not None
        if 1 < ratio < self.probe.previous_ratio / 4:
            # Iterative refinement removes the error that the Gram matrix left in the direction.
            self.apply(product)
            self.probe.direction -= product
            self.probe.previous_ratio = ratio
            return False
        if ratio > 1:
            self.min_eigenvalue, self.max_amplification = self.probe.fallback_eigenvalue, np.inf
        self.probe = None
        return ratio > 1

    def _is_within_budget(self, row_count: int, pass_count: int) -> bool:
        stored_count, d = self.moments.stored_count, len(self.mean)
        # Products on a block in cache run about 40 times as fast as elements are read from memory.
        work = (
            row_count * min(d**2 / 40, (stored_count / self.moments.row_count) ** 2 / 2) + d**3 / 50
        )
        return d <= MAX_COLUMNS and work <= max(NEGLIGIBLE_WORK, pass_count * stored_count)

    def _compute_sample_hessian(self, fraction: float) -> tuple[Array, float]:
        """Return the sample's standardized Hessian about the overall mean, and weight fraction."""
        density, d = self.moments.column_density, len(self.mean)
        center = self.mean if density is None else self.mean * (density > DENSE_COLUMN_THRESHOLD)
        reduction = SampleGram(Basis(create_monomials(d), center, None), fraction)
        gram = self.objective.executor.reduce(reduction)
        self.objective.check_finite(gram)
        weight_fraction = min(1.0, gram[d, d] / self.moments.total_weight)
        gram /= gram[d, d] or 1
        offset = self.mean - center
        cross_terms = np.outer(offset, gram[d, :d] - offset / 2)
        matrix = (gram[:d, :d] - cross_terms - cross_terms.T) * self.scale * self.scale[:, None]
        add_to_diagonal(matrix, self.objective.penalty.l2 * self.scale**2)
        return matrix, weight_fraction

    def _factorize(self, matrix: Array) -> float:
        """Return the ridge that was added to make `matrix` positive definite."""
        ridge = RIDGE
        while True:
            self.factor, reciprocal_condition = factorize_cholesky(
                (matrix + ridge * np.eye(len(matrix))).T
            )
            if reciprocal_condition > 0:
                return ridge
            ridge *= 100


@functools.lru_cache(maxsize=4)
def _create_random_vector(length: int) -> Array:
    return np.random.default_rng(0).standard_normal((length, 1))


@dataclass(frozen=True)
class SampleGram:
    """The Gram matrix of an evenly spread `fraction` of each partition's rows."""

    basis: Basis
    fraction: float

    def compute_partial(self, backend: Backend, dataset: Dataset) -> Array:
        dataset, n = dataset.with_targets(None), dataset.row_count
        if self.fraction == 1:
            return backend.compute_gram(dataset, self.basis)
        rows = np.unique(dataset.sample_row_indices(int(self.fraction * n) + 1))
        blocks = np.array_split(rows, 1 + len(rows) * dataset.X.stored_count // n // BLOCK_ELEMENTS)
        grams = (backend.compute_gram(dataset.take_rows(b), self.basis) for b in blocks if len(b))
        return functools.reduce(operator.add, grams)

    def merge_partials(self, backend: Backend, left: Array, right: Array) -> Array:
        return left + right
