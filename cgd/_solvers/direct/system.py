"""The summary as a scaled linear system, and the rounding errors that limit its rank."""

import math

import numpy as np

from cgd._reductions.qr.rounding import estimate_rounding_errors
from cgd._reductions.qr.summary import QRSummary
from cgd._solvers.direct import dense
from cgd._types import EPS, Array

MAX_RELATIVE_ROUNDING = 0.1  # of a column's norm, so that a column that varies adds rank by itself
MIN_INTEGER_MAGNITUDE = 2.0**23  # from which every float32 is an integer
PRODUCT_ERROR_FACTOR = 32  # of a product term's rounding error, relative to its mean


def compute_input_errors(summary: QRSummary, rounding_statistics: Array | None) -> Array:
    """Return the norm of each input column's storage error, in the units of the summary."""
    if rounding_statistics is None:
        return np.zeros(summary.basis.monomials.column_count)
    errors = estimate_rounding_errors(
        rounding_statistics, np.hypot(*summary.compute_input_moments())
    )
    return errors * (summary.basis.input_scale * math.sqrt(summary.total_weight))


class ScaledSystem:
    """A x ≈ z, on the `active` terms, each divided by its entry of `norms`.

    A product that is constant once centered still changes a polynomial's raw coefficients. So a
    penalty on those, and inference about them, set `keeps_products`, which makes it a zero column.
    """

    active: Array | slice
    errors: Array  # the relative rounding error of each column of A
    input_errors: Array | None = None  # see compute_input_errors; None if all inputs are exact

    def __init__(self, summary: QRSummary, keeps_products: bool = False) -> None:
        basis, monomials, factor = summary.basis, summary.basis.monomials, summary.factor
        d, p, root_weight = monomials.column_count, monomials.count, math.sqrt(summary.total_weight)
        self.summary, norms, means = summary, summary.compute_column_norms()[:p], summary.means[:p]
        # Inputs were rounded at the magnitude of their raw values, and products at their own.
        magnitudes = np.abs(means)
        magnitudes[d:] *= PRODUCT_ERROR_FACTOR
        magnitudes[:d] += np.abs(basis.center[:d] * basis.input_scale)
        errors = (EPS * root_weight) * magnitudes
        self.is_varying = is_varying = norms > 2 * errors
        if summary.rounding_statistics is not None and summary.rounding_statistics[1].any():
            self._account_for_input_errors(norms[:d])
        self.is_triangular = len(factor) == p + 1
        if monomials.degree == 1 and self.is_triangular and np.count_nonzero(is_varying) == p:
            self.A, self.z, self.active = factor[:p, :p] / norms, factor[:p, p:], slice(p)
            self.norms, self.errors = norms, errors / norms + summary.relative_error
            return
        # The square of a balanced 0/1 column is nearly constant, and must not be scaled up.
        norms[d:] = np.hypot(norms[d:], root_weight * means[d:])
        norms[~is_varying] = 1
        self.active = active = np.flatnonzero(
            is_varying | (keeps_products and monomials.degree > 1)
        )
        errors = errors * is_varying / norms
        errors[d:] += monomials.reduce_inputs(errors[:d], np.add)[d:]
        A = factor[:, active] * (is_varying / norms)[active]
        rows = np.flatnonzero(A.any(axis=1))
        self.is_triangular &= np.array_equal(rows, active)
        self.A, self.z = np.asfortranarray(A[rows]), factor[rows, p:]
        self.norms, self.errors = norms[active], errors[active] + summary.relative_error

    def _account_for_input_errors(self, norms: Array) -> None:
        summary, d = self.summary, len(norms)
        errors = compute_input_errors(summary, summary.rounding_statistics)
        if np.count_nonzero(is_constant := norms <= errors):
            is_constant &= np.abs(summary.basis.center[:d]) < MIN_INTEGER_MAGNITUDE
            is_constant &= self.is_varying[:d]
            self.is_varying &= ~summary.basis.monomials.reduce_inputs(is_constant, np.logical_or)
        # A column that was computed from the others has accumulated up to d rounding errors.
        errors *= max(1, math.sqrt(d) / 6)
        self.input_errors = np.minimum(errors, MAX_RELATIVE_ROUNDING * norms)

    def convert_solution(self, x: Array, value_at_means: Array | float) -> Array:
        """Return coefficients of [terms, 1], shape (output_count, term_count + 1)."""
        p = self.summary.term_count
        coefficients = np.zeros((x.shape[1], p + 1))
        coefficients[:, self.active] = x.T / self.norms
        coefficients[:, -1] = value_at_means - coefficients[:, :-1] @ self.summary.means[:p]
        return coefficients

    def bound_column_errors(self, input_errors: Array | None) -> Array:
        """Return each column's relative error, including that due to `input_errors`."""
        if input_errors is None:
            return self.errors
        monomials, d = self.summary.basis.monomials, len(input_errors)
        if monomials.degree == 1:
            return self.errors + input_errors[self.active] / self.norms
        norms, is_varying = self.summary.compute_column_norms()[:d], self.is_varying[:d]
        relative = np.divide(input_errors, norms, out=np.zeros(d), where=is_varying)
        return self.errors + monomials.reduce_inputs(relative, np.add)[self.active]

    def _propagate_rounding(self, directions: Array) -> Array:
        """Return the norm of the change that `input_errors` cause in each direction's polynomial.

        The errors of a polynomial's terms are correlated, so this uses its partial derivatives.
        """
        summary, errors, p = self.summary, self.input_errors, self.summary.term_count
        assert errors is not None
        if summary.basis.monomials.degree == 1:
            return np.sqrt(directions**2 @ (errors[self.active] / self.norms) ** 2)
        coefficients = self.convert_solution(directions.T, 0)
        # One column for each term and the constant, whose products are the mean products of these.
        values = np.zeros((len(summary.factor) + 1, p + 1))
        values[:-1, :p] = summary.factor[:, :p] / math.sqrt(summary.total_weight)
        values[-1] = np.append(summary.means[:p], 1)
        means = np.zeros(p) if summary.uncentered_means is None else summary.uncentered_means[:p]
        squares, operations = np.zeros(len(directions)), summary.basis.monomials.row_operations
        for j in np.flatnonzero(errors):
            # A Taylor shift has one row operation for each power of input j in a term.
            lower, higher, _ = operations[operations[:, 2] == j].T
            derivatives = coefficients[:, higher] * errors[j]
            squares += np.sum((derivatives @ values[:, lower].T) ** 2, axis=1)
            constants = derivatives[:, lower == p].sum(axis=1)
            squares += 2 * constants * (derivatives @ np.append(means, 0)[lower])
        return np.sqrt(np.maximum(squares, 0))

    def compute_svd(self) -> tuple[Array, Array, Array]:
        propagate = None if self.input_errors is None else self._propagate_rounding
        return dense.compute_truncated_svd(self.A, self.errors, propagate)

    def solve_min_norm(self) -> dense.DenseSolution:
        solution, errors = None, self.bound_column_errors(self.input_errors)
        if self.is_triangular and self.A.size:
            solution = dense.solve_triangular(self.A, self.z, errors)
        elif 0 < len(self.A) < self.A.shape[1]:
            solution = dense.solve_underdetermined(self.A, self.z, errors)
        return solution or dense.solve_by_svd(*self.compute_svd(), self.z)
