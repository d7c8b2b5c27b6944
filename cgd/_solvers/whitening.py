"""An approximate inverse Hessian for data whose Gram matrix is too large or too ill-conditioned.

It combines a diagonal, a QR factorization of a block of columns, and a low-rank term for outlying
rows. Every part is computed from all rows.
"""

import functools
from dataclasses import dataclass

import numpy as np
lazy from scipy import linalg

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis, create_monomials
from cgd._data.dataset import Dataset
from cgd._linalg import compute_inverse_sqrt, run_interruptibly
from cgd._reductions.executor import FunctionReduction
from cgd._reductions.moments import Moments, compute_moments
from cgd._reductions.qr.summary import estimate_qr_error, update_qr_factor
from cgd._solvers.objective import LinearObjective
from cgd._types import EPS, Array

MAX_OUTLIER_COUNT = 64
MAX_OUTLIER_ELEMENTS = 1 << 23
OUTLIER_RATIO = 100  # of a row's weighted squared norm to the largest among the other rows
PROJECTION_COUNT = 8
QR_BLOCK_ROWS = 2048
MAX_QR_ERROR = 1e-12  # relative to a column's norm


@dataclass
class OutlierFilter:
    """Selects rows by their weighted squared norm, which is estimated by random projections."""

    projections: Array
    max_norm: float = np.inf

    def estimate_norms(self, backend: Backend, dataset: Dataset) -> Array:
        projected = backend.predict(dataset.X, self.projections)[0]
        norms = np.einsum("ik,ik->i", projected, projected)
        return norms if dataset.sample_weight is None else norms * dataset.sample_weight

    def find_max_norms(self, backend: Backend, dataset: Dataset) -> Array:
        return np.sort(self.estimate_norms(backend, dataset))[-2 * MAX_OUTLIER_COUNT :]

    def clip_weights(self, backend: Backend, dataset: Dataset) -> tuple[Dataset, Array]:
        """Return the dataset with negligible weights on outliers, and each row's excess weight."""
        weights = dataset.get_weights()
        is_outlier = self.estimate_norms(backend, dataset) > self.max_norm
        # Not zero, because a partition may consist of outliers only.
        clipped = weights * np.where(is_outlier, EPS**3, 1)
        return dataset.with_weights(clipped), weights - clipped


class Whitening:
    """Multiplies by T Tᵀ, where T approximately whitens the centered columns."""

    def __init__(self, objective: LinearObjective, scale: Array) -> None:
        self.executor, self.total_weight = objective.executor, objective.moments.total_weight
        self.fit_intercept, self.l2 = objective.fit_intercept, objective.penalty.l2
        self.scale, self.mean, self.center = scale, objective.mean, objective.mean
        self.row_count, self.inlier_weight_fraction = objective.moments.row_count, 1.0
        self.block_indices, self.block_transform = np.zeros(0, np.intp), np.zeros((0, 0))
        self.null_basis = np.zeros((0, 0))  # orthonormal, in the block's scaled columns
        self.outlier_filter: OutlierFilter | None = None
        self.outlier_rows = self.outlier_deviations = self.outlier_basis = np.zeros((0, len(scale)))
        self.outlier_shrinkage = np.zeros(0)

    def apply(self, gradient: Array) -> None:
        """Overwrite `gradient`, shape (output_count, column_count), with the product."""
        self._whiten(gradient)
        # Two square roots stay positive definite where one Woodbury update would cancel.
        for _ in range(2 if len(self.outlier_basis) else 0):
            components = np.einsum("kj,rj->kr", gradient, self.outlier_basis)
            components *= self.outlier_shrinkage
            gradient -= np.einsum("kr,rj->kj", components, self.outlier_basis)
        block = gradient[:, self.block_indices]
        gradient[:, self.block_indices] = np.einsum("kr,jr->kj", block, self.block_transform)
        gradient *= self.scale

    def compute_null_components(self, coef: Array) -> Array:
        """Return the part of `coef`, shape (output_count, column_count), that has no effect."""
        indices, result = self.block_indices, np.zeros(coef.shape)
        scale = self.scale[indices]
        weights = np.einsum("kj,jr->kr", coef[:, indices] / scale, self.null_basis)
        result[:, indices] = np.einsum("kr,jr->kj", weights, self.null_basis) * scale
        return result

    def _whiten(self, rows: Array) -> Array:
        rows *= self.scale
        block = rows[:, self.block_indices]
        rows[:, self.block_indices] = np.einsum("kj,jr->kr", block, self.block_transform)
        return rows

    def separate_outliers(self) -> bool:
        """Move rows of dominant norm or weight to the low-rank term. Return whether any exist."""
        d = len(self.scale)
        center = (
            self.executor.reduce(FunctionReduction(_estimate_center, lambda a, _: a))
            * self.fit_intercept
        )
        projections = np.random.default_rng(0).standard_normal((PROJECTION_COUNT, d)) * self.scale
        outlier_filter = OutlierFilter(np.column_stack([projections, -projections @ center]))
        norms = self.executor.reduce(FunctionReduction(outlier_filter.find_max_norms, np.append))
        norms = -np.sort(-norms[norms > 0])
        count = min(MAX_OUTLIER_COUNT, MAX_OUTLIER_ELEMENTS // d, len(norms) // 2)
        if not count or norms[0] <= OUTLIER_RATIO * norms[count]:
            return False
        outlier_filter.max_norm, self.outlier_filter = OUTLIER_RATIO * norms[count], outlier_filter
        split = functools.partial(_split_outliers, outlier_filter)
        moments, values = self.executor.reduce(FunctionReduction(split, _merge_splits))
        values, root_weights = values[:, :-1], np.sqrt(values[:, -1:])
        rows = (values - self.mean) * root_weights
        fraction = moments.total_weight / self.total_weight
        variance, mean = moments.variance[:d], moments.mean[:d]
        self.center, self.inlier_weight_fraction = mean * self.fit_intercept, fraction
        # The largest outliers inflate the overall mean, which would hide the smaller ones.
        self.outlier_deviations = (values - self.center) * root_weights / np.sqrt(self.total_weight)
        if self.fit_intercept:
            rows = np.vstack([rows, np.sqrt(moments.total_weight) * (mean - self.mean)])
        else:
            variance = variance + mean**2
        # A column that varies only in the outlying rows keeps its scale.
        is_varying = fraction * variance * self.scale**2 > EPS**2
        self.scale = np.where(
            is_varying, compute_inverse_sqrt(fraction * variance + self.l2), self.scale
        )
        self.outlier_rows = rows / np.sqrt(self.total_weight)
        self._factorize_outliers()
        return True

    def _factorize_outliers(self) -> None:
        if len(self.outlier_rows):
            rows = self._whiten(self.outlier_rows.copy())
            _, singular_values, self.outlier_basis = np.linalg.svd(rows, full_matrices=False)
            self.outlier_shrinkage = 1 - 1 / np.hypot(1, singular_values)

    def factorize_block(self, indices: Array) -> None:
        """Whiten these columns exactly, and exclude directions in which they are dependent."""
        center, scale, count = self.center[indices], self.scale[indices], len(indices)
        factorize = functools.partial(_factorize_columns, indices, center, self.outlier_filter)
        factor = self.executor.reduce(FunctionReduction(factorize, _merge_factors))
        # The first row holds the means, so leaving it out centers the columns.
        factor = factor[int(self.fit_intercept) :, 1:] * (scale / np.sqrt(self.total_weight))
        # Clipped copies of the outlying rows keep the directions that only they determine.
        outliers = self.outlier_deviations[:, indices] * scale
        outliers /= np.maximum(1, 1e6 * np.linalg.norm(outliers, axis=1, keepdims=True))
        factor = np.vstack([factor, outliers])
        factor = update_qr_factor(
            np.diag(np.sqrt(self.l2) * scale), np.asfortranarray(factor), count - 1
        )
        block_count = self.executor.partition_count + self.row_count / QR_BLOCK_ROWS
        errors = EPS * np.abs(center) * scale * np.sqrt(self.inlier_weight_fraction)
        # A column that varies only in the outlying rows has a small norm here.
        qr_error = min(MAX_QR_ERROR, 4 * estimate_qr_error(count) * np.sqrt(block_count))
        errors += qr_error * np.linalg.norm(factor, axis=0).clip(EPS)
        inverse = run_interruptibly(factor.shape, _invert_factor, factor, errors)
        self.block_transform, self.null_basis = inverse
        self.block_indices = indices
        self._factorize_outliers()


def _invert_factor(factor: Array, column_errors: Array) -> tuple[Array, Array]:
    """Return square T, where T Tᵀ is the pseudo-inverse of factorᵀ factor, and a null basis."""
    inverse, is_singular = linalg.lapack.dtrtri(factor)
    with np.errstate(all="ignore"):
        if not is_singular and np.linalg.norm(inverse * column_errors[:, None]) < 0.1:
            return inverse, factor[:, :0]
    triangle, order = linalg.qr(factor / column_errors, mode="r", pivoting=True)
    errors, rank = column_errors[order], int(np.sum(np.abs(triangle.diagonal()) > 1))
    inverse = linalg.solve_triangular(triangle[:rank, :rank], np.eye(rank))
    # A direction is null if the columns' errors, or those of the arithmetic, could explain it.
    arithmetic_error = errors.min() * np.linalg.norm(triangle[0] * errors)
    relative_errors = np.linalg.norm(inverse, axis=0)
    relative_errors += arithmetic_error * np.linalg.norm(inverse / errors[:rank, None], axis=0)
    rank = int(np.argmin(np.append(relative_errors < 1, False)))
    root = np.zeros(factor.shape)
    root[:rank, :rank] = inverse[:rank, :rank] / errors[:rank, None]
    null = np.linalg.qr(_compute_null_vectors(triangle, rank) / errors[:, None])[0]
    root, null = root[np.argsort(order)], null[np.argsort(order)]
    return root - null @ (null.T @ root), null


def _compute_null_vectors(triangle: Array, rank: int) -> Array:
    """Take a pivoted QR factor whose columns have errors of norm 1, and its numerical rank.

    Each dependent column is expressed by only as many pivots as its error requires. The later ones
    may be nearly dependent, and would amplify that error.
    """
    dependent = triangle[:rank, rank:]
    tail_norms = np.sqrt(np.cumsum(dependent[::-1] ** 2, axis=0))[::-1]
    combinations = linalg.solve_triangular(triangle[:rank, :rank], dependent * (tail_norms > 1))
    return np.vstack([-combinations, np.eye(len(triangle) - rank)])


def _estimate_center(backend: Backend, dataset: Dataset) -> Array:
    return dataset.estimate_column_medians()[: dataset.column_count]


def _split_outliers(
    outlier_filter: OutlierFilter, backend: Backend, dataset: Dataset
) -> tuple[Moments, Array]:
    """Return the moments under clipped weights, and the outlying rows with their excess weight."""
    clipped, excess_weights = outlier_filter.clip_weights(backend, dataset)
    indices = np.flatnonzero(excess_weights)
    rows = dataset.X.take_rows(indices).to_dense()
    return compute_moments(backend, clipped), np.column_stack([rows, excess_weights[indices]])


def _merge_splits(a: tuple[Moments, Array], b: tuple[Moments, Array]) -> tuple[Moments, Array]:
    return a[0].merge(b[0]), np.vstack([a[1], b[1]])


def _factorize_columns(
    indices: Array,
    center: Array,
    outlier_filter: OutlierFilter | None,
    backend: Backend,
    dataset: Dataset,
) -> Array:
    """Return the Householder QR factor of √s [1, X[:, indices] - center].

    The closed form's summary may come from a Gram matrix, which merges nearly equal columns.
    """
    if outlier_filter:
        dataset = outlier_filter.clip_weights(backend, dataset)[0]
    basis = Basis(create_monomials(len(indices)), center, None)
    factor = np.zeros((basis.width, basis.width), order="F")
    for start in range(0, dataset.row_count, QR_BLOCK_ROWS):
        block = dataset.with_targets(None).take_rows(slice(start, start + QR_BLOCK_ROWS))
        if len(indices) < dataset.column_count:
            block = block._replace(X=block.X.take_columns(indices))
        factor = update_qr_factor(
            factor, np.roll(backend.compute_design(block, basis), 1, axis=1), len(indices)
        )
    return factor


def _merge_factors(a: Array, b: Array) -> Array:
    return update_qr_factor(a, b.copy(order="F"), len(a) - 1)
