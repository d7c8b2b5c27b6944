"""From rows to a summary: by a Gram matrix where that keeps enough digits, else by QR."""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg.blas import dger

from cgd._backends.protocol import Backend, Shortcuts
from cgd._data.basis import Basis, Monomials, choose_basis
from cgd._data.dataset import Dataset
from cgd._data.matrix import DenseMatrix
from cgd._reductions.qr.gram import (
    add_uncentered_statistics,
    check_range,
    compute_centered_gram,
    compute_centered_squares,
)
from cgd._reductions.qr.rounding import measure_rounding, merge_rounding
from cgd._reductions.qr.summary import (
    QRSummary,
    choose_recentered_basis,
    estimate_qr_error,
    merge_summaries,
    update_qr_factor,
)
from cgd._types import Array

# Limits on the norm of the inverse correlation matrix. Its digits are lost from the factor, and
# so from the standard errors; refinement recovers them for the coefficients.
MAX_REFINED_CONDITION = 1e8
MAX_UNREFINED_CONDITION = 1e4
MIN_RELATIVE_RESIDUAL = 1e-3  # that a Gram matrix resolves without refinement
SMALL_WORK = 1 << 20  # multiply-adds, up to which the cost of Householder QR is negligible
BLOCK_ELEMENTS = 1 << 15
MAX_BLOCK_ELEMENTS = 1 << 21
MAX_SHORTCUT_WIDTH = 160  # of the terms and outputs; LAPACK is faster beyond it
MAX_FACTOR_ELEMENTS = 400_000_000


class QRReduction(NamedTuple):
    monomials: Monomials
    fit_intercept: bool
    l2: float
    is_single_pass: bool = False  # the solution cannot be refined, and `l2` may change later

    def compute_partial(self, backend: Backend, dataset: Dataset) -> QRSummary:
        order, row_count = self.monomials.count + 1, dataset.count_weighted_rows()
        width = self.monomials.count + dataset.output_count
        if (size := min(row_count, order) * width) > MAX_FACTOR_ELEMENTS:
            raise ValueError(
                f"The closed form on {row_count:,} rows of {width:,} terms and outputs needs "
                f"matrices of {size:,} numbers; the limit is {MAX_FACTOR_ELEMENTS:,}. "
                "Use GDRegressor."
            )
        shortcuts = backend.get_shortcuts() if width <= MAX_SHORTCUT_WIDTH else None
        is_centered_linear = self.fit_intercept and self.monomials.degree == 1
        if shortcuts and is_centered_linear and isinstance(dataset.X, DenseMatrix):
            basis = Basis(self.monomials, shortcuts.estimate_center(dataset), None)
        else:
            basis = choose_basis(dataset, self.monomials, self.fit_intercept)
        summary, is_small = None, dataset.row_count * order * width < SMALL_WORK
        if row_count > order and not (is_small and self.is_single_pass):
            basis, summary = self._factorize_gram(backend, shortcuts, dataset, basis, is_small)
        if not summary or (self.is_single_pass and _has_cancelled_residual(summary)):
            summary = _compute_householder_summary(backend, dataset, basis, self.fit_intercept)
            # The first center ignores the weights.
            if dataset.sample_weight is not None and (
                recentered := choose_recentered_basis(summary)
            ):
                summary = _compute_householder_summary(backend, dataset, recentered, True)
        statistics = measure_rounding(backend, dataset), sum_log_weights(dataset)
        return QRSummary(*summary[:7], *statistics, *summary[9:])

    def _factorize_gram(
        self,
        backend: Backend,
        shortcuts: Shortcuts | None,
        dataset: Dataset,
        basis: Basis,
        is_small: bool,
    ) -> tuple[Basis, QRSummary | None]:
        """Return the basis, whose center may have moved, and the summary if it is accurate."""
        p, row_count, gram = self.monomials.count, dataset.count_weighted_rows(), None
        is_unrefined = self.is_single_pass or is_small
        max_condition = MAX_UNREFINED_CONDITION if is_unrefined else MAX_REFINED_CONDITION
        if shortcuts:
            gram = backend.compute_gram(dataset, basis)
            if parts := shortcuts.factorize_gram(gram, p, self.fit_intercept, max_condition):
                counts, error = (row_count, dataset.total_weight), estimate_qr_error(len(gram) - 1)
                summary = QRSummary(basis, self.fit_intercept, *counts, *parts, error)
                if not self.fit_intercept:
                    sums, squares = gram[-1, :-1], gram.diagonal()[:-1]
                    summary = add_uncentered_statistics(summary, dataset, sums, squares)
                return basis, summary
        with np.errstate(all="ignore"):
            centered = compute_centered_gram(backend, dataset, basis, self.fit_intercept, gram)
            l2 = 0.0 if self.is_single_pass else self.l2
            may_whiten = not is_small and row_count > 4 * (p + 1)
            return centered.basis, centered.factorize(max_condition, l2, may_whiten)

    def extend_summary(self, backend: Backend, summary: QRSummary, chunk: Dataset) -> QRSummary:
        (order, width), shortcuts = summary.factor.shape, backend.get_shortcuts()
        is_small = width <= MAX_SHORTCUT_WIDTH and chunk.X.row_count * order * width < SMALL_WORK
        # The rows are read in the summary's basis, so it must be the heavier of the two.
        keeps_basis = self.monomials.degree == 1 and chunk.total_weight <= summary.total_weight
        is_triangular = summary.is_centered and order == self.monomials.count + 1
        can_update = is_small and keeps_basis and is_triangular
        if not (
            shortcuts and can_update and (parts := shortcuts.add_rows_to_factor(summary, chunk))
        ):
            return merge_summaries(backend, summary, self.compute_partial(backend, chunk))
        chunk_count = chunk.count_weighted_rows()
        row_count = summary.row_count + chunk_count
        weight = summary.total_weight + chunk.total_weight
        error = math.hypot(summary.relative_error, estimate_qr_error(width))
        rounding = merge_rounding(
            summary.rounding_statistics, measure_rounding(backend, chunk), chunk_count / row_count
        )
        log_sum = summary.log_weight_sum + sum_log_weights(chunk)
        return QRSummary(summary.basis, True, row_count, weight, *parts, error, rounding, log_sum)

    def merge_partials(self, backend: Backend, left: QRSummary, right: QRSummary) -> QRSummary:
        return merge_summaries(backend, left, right)


def sum_log_weights(dataset: Dataset) -> float:
    """Return Σ log s over the positive weights, as logarithms of products where those are safe."""
    if (sample_weight := dataset.sample_weight) is None:
        return 0.0
    total, step = 0.0, 4 * BLOCK_ELEMENTS
    for start in range(0, len(sample_weight), step):
        block = sample_weight[start : start + step]
        if not block.min() > 0:
            block = block + (block == 0)
        if len(block) == step:
            with np.errstate(all="ignore"):
                products = block.reshape(32, -1).prod(axis=0, dtype=np.float64)
            if products.min() > 1e-200 and products.max() < 1e200:
                block = products
        total += np.log(block, dtype=np.float64).sum()
    return float(total)


def _has_cancelled_residual(summary: QRSummary) -> bool:
    """A Gram matrix gives the residual norm as a difference, which a near-exact fit cancels."""
    targets = summary.factor[:, summary.term_count :]
    return bool((np.abs(targets[-1]) < MIN_RELATIVE_RESIDUAL * np.hypot.reduce(targets)).any())


@np.errstate(all="ignore")
def _compute_householder_summary(
    backend: Backend, dataset: Dataset, basis: Basis, is_centered: bool
) -> QRSummary:
    width, p, row_count, summary = basis.width - 1, basis.monomials.count, dataset.row_count, None
    step = max(min(2048, max(p, 64, MAX_BLOCK_ELEMENTS // width)), BLOCK_ELEMENTS // width)
    step = row_count if row_count <= p + 1 else step
    for start in range(0, row_count, step):
        block = dataset if step >= row_count else dataset.take_rows(slice(start, start + step))
        design = backend.compute_design(block, basis)
        if not math.isfinite(design.sum()):
            dataset.raise_nonfinite_error()
        if block.sample_weight is not None:
            design = np.asfortranarray(design[block.sample_weight > 0])
        if len(design):
            part = _wrap_rows(design, basis, is_centered)
            if summary is None:
                summary = part._replace(factor=update_qr_factor(part.factor[:0], part.factor, p))
            else:
                summary = merge_summaries(backend, summary, part)
    assert summary is not None
    check_range(dataset, basis, summary.compute_column_norms() ** 2)
    return summary


def _wrap_rows(design: Array, basis: Basis, is_centered: bool) -> QRSummary:
    """Return a summary whose factor is the rows themselves, for the caller to triangularize."""
    rows, root_weights, p = design[:, :-1], design[:, -1], basis.monomials.count
    weight = float(np.einsum("i,i", root_weights, root_weights))
    error = estimate_qr_error(rows.shape[1])
    means = np.einsum("i,ij->j", root_weights, rows) / weight
    if not is_centered:
        y = rows[:, p:] / root_weights[:, None]
        squares = compute_centered_squares(y, root_weights**2, means[p:])
        zeros = np.zeros(len(means))
        return QRSummary(
            basis, False, len(rows), weight, zeros, rows, error, None, 0, means, squares
        )
    # A Householder reflection moves the means into the first row, and centers the other rows.
    pivot = (rows[0] + math.sqrt(weight) * means) / (root_weights[0] + math.sqrt(weight))
    centered = dger(-1.0, root_weights, pivot, a=rows, overwrite_a=True)[1:]
    return QRSummary(basis, True, len(rows), weight, means, centered, error)
