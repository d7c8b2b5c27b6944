"""Standard errors and intervals of least squares with levels."""

import functools
import math

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._data.encoding import Encoding
from cgd._exceptions import NotAvailableError
from cgd._models.inference import Inference, InverseHessian
from cgd._reductions.levels import LevelSummary
from cgd._reductions.prediction import predict_linear
from cgd._reductions.qr.summary import convert_to_raw_powers
from cgd._solvers.direct.level_system import MAX_DIRECT_ELEMENTS, MAX_DIRECT_LEVELS
from cgd._solvers.direct.levels import LevelFit
from cgd._types import Array

MIN_NULL_EFFECT = 1e-6  # relative to the largest change that one column makes in a null direction
SIZE_NOTE = (
    "The errors of the levels and of the intercept are not computed: the levels outside the "
    f"largest column exceed {MAX_DIRECT_LEVELS:,}, or their product with its levels exceeds "
    f"{MAX_DIRECT_ELEMENTS:,}."
)


class LevelInference(Inference):
    """The base class covers the terms, after their regression on the levels."""

    def __init__(
        self, backend: Backend, summary: LevelSummary, encoding: Encoding, fit: LevelFit
    ) -> None:
        squares = fit.solution.residual_sum_of_squares
        super().__init__(
            backend, fit.within, fit.term_solution._replace(residual_sum_of_squares=squares)
        )
        self.fit, self.encoding, self.total_summary = fit, encoding, summary.dense
        self.has_intercept, self.has_level_errors = summary.fit_intercept, fit.system.is_direct
        self._set_parameter_count(self.rank + fit.system.compute_rank())

    def _extend_directions(self, directions: Array) -> Array:
        """Add the effects that cancel the regression of each row of term coefficients."""
        p = directions.shape[1]
        effects = -np.einsum("rj,lj->rl", directions, self.fit.regressions[:, :p], optimize=p > 16)
        effects[:, -1] -= directions @ self.total_summary.means[:p]
        return np.hstack([directions, effects])

    def _convert_to_raw(self, rows: Array) -> Array:
        p, raw = self.summary.term_count, rows.copy()
        terms = np.hstack([rows[:, :p], rows[:, -1:]])
        terms = convert_to_raw_powers(self.backend, self.summary.basis, terms)[0]
        raw[:, :p], raw[:, -1] = terms[:, :p], terms[:, -1]
        self.encoding.normalize_effects(raw, self.has_intercept, is_penalized=False)
        return raw

    @functools.cached_property
    def _level_directions(self) -> tuple[Array, Array]:
        """Return rows of the inverse's factor and of the null space, with zeros for the terms."""
        system, padding = self.fit.system, [(0, 0), (self.summary.term_count, 0)]
        factor, null = system.factorize_inverse()
        # The first level may be the reference of all the others, so it joins the factor.
        first = np.zeros((1, factor.shape[1]))
        first[0, system.largest.start] = math.sqrt(system.inverse[0, 0])
        null = np.random.default_rng(0).standard_normal((3, len(null))) @ null
        return np.pad(np.vstack([factor, first]), padding), np.pad(null, padding)

    def get_inverse_hessian(self, has_levels: bool = True) -> InverseHessian:
        p, system = self.summary.term_count, self.fit.system
        rows = self._extend_directions(self.covariance_factor[:-1, :p])
        group_index, diagonal = None, np.zeros(0)
        if has_levels and self.has_level_errors:
            rows = np.vstack([rows, self._level_directions[0]])
            group_index = self.encoding.groups.index(system.largest)
            diagonal = np.append(0, system.inverse[1:, 0])
        raw, start = self._convert_to_raw(rows), p + system.largest.start
        basis = self.fit.solution.basis
        return InverseHessian(raw, rows if basis else raw, basis, group_index, start, diagonal)

    @functools.cached_property
    def _null_directions(self) -> Array:
        """Return random ones, in which no column changes a prediction by much more than 1."""
        summary, p = self.total_summary, self.summary.term_count
        rng = np.random.default_rng(0)
        system = self.system
        norms = summary.compute_column_norms()[:p]
        terms = rng.standard_normal((3, p)) / np.where(norms > 0, norms, np.inf)
        scaled = terms[:, system.active] * system.norms
        terms[:, system.active] = (
            scaled - scaled @ self.directions.T @ self.directions
        ) / system.norms
        terms *= super().find_undetermined()[:p]
        null = self._extend_directions(terms * math.sqrt(summary.total_weight))
        if self.has_level_errors:
            levels = self._level_directions[1]
            null += levels / np.abs(levels).max(axis=1, keepdims=True).clip(1e-300)
        return null

    def find_undetermined(self) -> Array:
        p, terms = self.summary.term_count, super().find_undetermined()
        null = self._convert_to_raw(self._null_directions)
        is_undetermined = np.abs(null).max(axis=0) > MIN_NULL_EFFECT
        is_undetermined[:p] = terms[:p]
        is_undetermined[-1] |= terms[-1]
        return is_undetermined

    def find_omitted(self, has_levels: bool) -> Array:
        p = self.summary.term_count
        is_omitted = np.zeros(p + self.encoding.level_count + 1, bool)
        is_omitted[p:] = not (has_levels and self.has_level_errors)
        is_omitted[[p + start for start in self.encoding.get_references(self.has_intercept)]] = True
        return is_omitted

    def get_notes(self) -> list[str]:
        return [] if self.has_level_errors else [SIZE_NOTE]

    def spans_constant(self) -> bool:
        return self.total_summary.is_centered

    def compute_leverage(self, backend: Backend, dataset: Dataset, matrices: Array | None) -> Array:
        if not self.has_level_errors:
            raise NotAvailableError(f"Intervals are not available. {SIZE_NOTE}")
        if matrices is not None:
            raise NotAvailableError(
                "Intervals with categorical columns require covariance='classical'."
            )
        inverse, leverage = self.get_inverse_hessian(), np.empty((dataset.row_count, 1))
        diagonal = np.zeros((1, inverse.rows.shape[1]))
        diagonal[0, inverse.start : inverse.start + len(inverse.diagonal)] = inverse.diagonal
        basis, step = self.summary.basis, max(256, (1 << 19) // max(1, len(inverse.rows)))
        for start in range(0, dataset.row_count, step):
            block = dataset.take_rows(rows := slice(start, start + step))
            directions = predict_linear(backend, block, inverse.rows, inverse.basis)
            leverage[rows] = predict_linear(backend, block, diagonal, inverse.basis, power=2)
            leverage[rows, 0] += np.einsum("ij,ij->i", directions, directions)
            null = predict_linear(backend, block, self._null_directions, basis)
            leverage[rows][np.abs(null).max(axis=1) > 100 * MIN_NULL_EFFECT] = np.inf
        return leverage
