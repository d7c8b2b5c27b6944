"""Standard errors and intervals of weighted least squares, from the summary alone."""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis
from cgd._data.dataset import Dataset
from cgd._exceptions import NotAvailableError
from cgd._reductions.qr.rounding import measure_rounding
from cgd._reductions.qr.summary import QRSummary, change_basis, convert_to_raw_powers
from cgd._solvers.direct.solver import LeastSquaresSolution
from cgd._solvers.direct.system import ScaledSystem, compute_input_errors
from cgd._types import EPS, Array
from cgd._validation import validate_float

BLOCK_ELEMENTS = 1 << 18
MIN_NULL_FRACTION = 1e-7  # of a null direction, above which a column takes part in it
NULL_ROW_FRACTION = 1e-9  # of a row's norm, above which its null component is significant


class InverseHessian(NamedTuple):
    """It is FᵀF + diag(D), where D is nonzero only for the levels of one column."""

    raw_rows: Array  # F for the raw coefficients
    rows: Array  # F for `basis`
    basis: Basis | None
    group_index: int | None = None  # of that column
    start: int = 0  # the index of its first coefficient
    diagonal: Array = np.zeros(0)

    def compute_norms(self) -> Array:
        """Return the square roots of the diagonal."""
        norms, rows = np.zeros(self.raw_rows.shape[1]), self.raw_rows
        levels = slice(self.start, self.start + len(self.diagonal))
        for terms in slice(levels.start), slice(levels.stop, None):  # whose squares may overflow
            norms[terms] = np.hypot.reduce(rows[:, terms], initial=0)
        norms[levels] = np.sqrt(np.einsum("rl,rl->l", *[rows[:, levels]] * 2) + self.diagonal)
        return norms


class RobustCovariance(NamedTuple):
    variances: Array  # (output_count, coefficient_count), with NaN where undefined
    matrices: Array  # M of each output, whose covariance is FᵀMF if D is zero
    degrees_of_freedom: int  # of the t distribution
    notes: list[str]


class Inference:
    """The coefficients' covariance is variance * FᵀF for F = covariance_factor.

    It is in the basis of the solution.
    """

    robust: RobustCovariance | None = None
    has_level_errors = True

    def __init__(
        self, backend: Backend, summary: QRSummary, solution: LeastSquaresSolution
    ) -> None:
        assert solution.residual_sum_of_squares is not None
        if solution.basis is not None:
            summary = change_basis(backend, summary, solution.basis)
        self.backend, self.summary, p = backend, summary, summary.term_count
        self.residual_sum_of_squares = solution.residual_sum_of_squares
        self.system = ScaledSystem(summary, keeps_products=True)
        _, sigma, self.directions = self.system.compute_svd()
        self.singular_values, self.rank = sigma, len(sigma)
        self.covariance_factor = np.zeros((self.rank + 1, p + 1))
        self.covariance_factor[:-1] = self.system.convert_solution(self.directions.T / sigma, 0)
        self.covariance_factor[-1, -1] = summary.is_centered / math.sqrt(summary.total_weight)
        self.total_summary, self.has_intercept = summary, summary.is_centered
        self.row_count = summary.row_count
        self._set_parameter_count(self.rank + summary.is_centered)

    def _set_parameter_count(self, count: int) -> None:
        self.model_rank = count - self.has_intercept
        self.degrees_of_freedom = self.row_count - count
        degrees = self.degrees_of_freedom
        self.variance = self.residual_sum_of_squares / (degrees if degrees > 0 else math.nan)

    def get_inverse_hessian(self, has_levels: bool = True) -> InverseHessian:
        basis, rows = self.summary.basis, self.covariance_factor
        return InverseHessian(convert_to_raw_powers(self.backend, basis, rows)[0], rows, basis)

    def find_omitted(self, has_levels: bool) -> Array:
        """Return a mask of the coefficients whose errors are not computed."""
        return np.zeros(self.summary.term_count + 1, bool)

    def get_notes(self) -> list[str]:
        return []

    def _bound_null_error(self, input_errors: Array | None) -> float:
        """Return a bound on ‖A v‖ for a unit vector v of the numerical null space."""
        null_fractions = np.sqrt(np.maximum(1 - np.sum(self.directions**2, axis=0), 0))
        return 2 * (null_fractions * self.system.bound_column_errors(input_errors)).max(initial=0)

    def spans_constant(self) -> bool:
        """Whether the model has an intercept, or a combination of its terms is constant."""
        summary, system = self.summary, self.system
        if summary.uncentered_means is None:
            return summary.is_centered
        products = summary.uncentered_means[: summary.term_count][system.active]
        products = products * math.sqrt(summary.total_weight) / system.norms
        # The projection of the normalized constant column onto the left singular vectors.
        projection = self.directions @ products / self.singular_values
        tolerance = (
            16 * summary.relative_error * (1 + np.sum((projection / self.singular_values) ** 2))
        )
        return bool(1 - projection @ projection < min(tolerance, 1e-6))

    def find_undetermined(self) -> Array:
        """Return a mask of the raw coefficients that the data does not determine."""
        basis = self.summary.basis
        is_undetermined = np.append(np.ones(basis.monomials.count, bool), False)
        is_undetermined[self.system.active] = False
        if self.rank < len(self.system.norms):
            null = np.random.default_rng(0).standard_normal((3, len(self.system.norms)))
            null -= null @ self.directions.T @ self.directions
            # Rounded inputs perturb the null space, by their error times the pseudo-inverse.
            errors = np.zeros(len(self.system.norms))
            if self.system.input_errors is not None:
                errors = np.hypot.reduce(
                    self.directions.T / self.singular_values, axis=1, initial=0
                )
                errors *= self._bound_null_error(self.system.input_errors)
            errors = errors.clip(MIN_NULL_FRACTION, 0.01)
            null *= np.abs(null).max(axis=0) > errors
            # Compare each raw coefficient with what it would be if nothing cancelled.
            coefficients = self.system.convert_solution(null.T, 0)
            bounds = np.abs(coefficients)
            bounds[:, -1] = bounds[:, :-1] @ np.abs(self.summary.means[: len(is_undetermined) - 1])
            unsigned = Basis(basis.monomials, -np.abs(basis.center), basis.scale)
            raw = convert_to_raw_powers(self.backend, basis, coefficients)[0]
            bounds = convert_to_raw_powers(self.backend, unsigned, bounds)[0]
            is_undetermined |= (np.abs(raw) > errors.max() * bounds).any(axis=0)
        return is_undetermined

    def compute_standard_errors(self) -> Array:
        """Return shape (output_count, term_count + 1), with NaN where undefined."""
        if self.robust:
            errors = np.sqrt(self.robust.variances)
        else:
            errors = np.sqrt(self.variance)[:, None] * self.get_inverse_hessian().compute_norms()
        errors[:, self.find_undetermined() | self.find_omitted(has_levels=True)] = np.nan
        return errors

    def compute_wald_statistic(self, coefficients: Array) -> Array:
        """Return the robust F statistic of the terms, given their `coefficients` in the basis."""
        assert self.robust is not None
        statistics, rank = np.full(len(coefficients), np.nan), self.rank
        if (
            self.model_rank != rank
            or not rank
            or (self.spans_constant() and not self.has_intercept)
        ):
            return statistics
        scaled = (
            coefficients[:, : self.summary.term_count][:, self.system.active] * self.system.norms
        )
        for k, theta in enumerate(scaled @ self.directions.T * self.singular_values):
            matrix = self.robust.matrices[k, :rank, :rank]
            if np.isfinite(matrix).all() and np.linalg.matrix_rank(matrix) == rank:
                statistics[k] = theta @ np.linalg.solve(matrix, theta) / rank
        return statistics

    @property
    def t_degrees(self) -> int:
        return self.robust.degrees_of_freedom if self.robust else self.degrees_of_freedom

    def compute_quantile(self, level: float) -> float:
        level = validate_float("level", level, is_positive=True, below=1)
        return float(stdtrit(self.t_degrees, (1 + level) / 2))

    def compute_half_widths(
        self, backend: Backend, dataset: Dataset, level: float, weights: Array | None, is_mean: bool
    ) -> Array:
        """Return the half-widths for the mean, or for new observations with `weights`."""
        noise_ratio = np.full(1, self.summary.row_count / self.summary.total_weight)
        if weights is not None:
            with np.errstate(divide="ignore"):
                noise_ratio = 1 / weights.astype(np.float64)
        quantile = self.compute_quantile(level)
        if self.degrees_of_freedom <= 0:
            raise NotAvailableError(
                "Intervals are undefined: the fit has as many free coefficients as rows, which "
                "leaves nothing to estimate the noise from."
            )
        leverage = self.compute_leverage(
            backend, dataset, self.robust.matrices if self.robust else None
        )
        with np.errstate(invalid="ignore"):
            variances = leverage if self.robust else leverage * self.variance
        variances = np.where(np.isinf(leverage), np.inf, variances)
        return quantile * np.sqrt(
            variances + (0 if is_mean else noise_ratio[:, None] * self.variance)
        )

    def compute_leverage(self, backend: Backend, dataset: Dataset, matrices: Array | None) -> Array:
        """Return ‖F x‖² of each row, or (F x)ᵀ M F x for each M; infinity where undetermined."""
        basis, step = self.summary.basis, max(256, BLOCK_ELEMENTS // self.summary.basis.width)
        result = np.empty((dataset.row_count, 1 if matrices is None else len(matrices)))
        input_errors = np.maximum(
            compute_input_errors(self.summary, self.summary.rounding_statistics),
            compute_input_errors(self.summary, measure_rounding(backend, dataset)),
        )
        for start in range(0, dataset.row_count, step):
            design = backend.compute_design(
                dataset.take_rows(rows := slice(start, start + step)), basis
            )
            whitened = design @ self.covariance_factor.T
            result[rows, 0] = leverage = np.einsum("ij,ij->i", whitened, whitened)
            if matrices is not None:
                result[rows] = np.einsum("kij,ij->ik", whitened @ matrices, whitened).clip(0)
            if self.rank < basis.monomials.count:
                result[rows][~self._find_estimable_rows(design, leverage, input_errors)] = np.inf
        return result

    def _find_estimable_rows(self, design: Array, leverage: Array, input_errors: Array) -> Array:
        """Return which rows lie in the row space of the fitted data, to within rounding error."""
        summary, system, terms = self.summary, self.system, self.summary.basis.monomials
        d = terms.column_count
        rows = design[:, :-1] - summary.means[: terms.count]
        is_constant = ~system.is_varying[:d]
        limits = EPS * np.abs(summary.basis.center[:d] * summary.basis.input_scale)
        limits = 8 * (limits + input_errors / math.sqrt(summary.total_weight))
        has_same_constants = (np.abs(rows[:, :d]) <= limits)[:, is_constant].all(axis=1)
        rows[:, terms.reduce_inputs(is_constant, np.logical_or)] = 0
        rows = rows[:, system.active] / system.norms
        null_components = rows - rows @ self.directions.T @ self.directions
        error = 4 * self._bound_null_error(input_errors) * self.singular_values.max(initial=0)
        tolerance = error * np.sqrt(leverage) + NULL_ROW_FRACTION * np.linalg.norm(rows, axis=1)
        return has_same_constants & (np.linalg.norm(null_components, axis=1) <= tolerance)
