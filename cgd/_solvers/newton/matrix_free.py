"""Newton steps by preconditioned conjugate gradients, for wide tables and for a softmax."""

import functools
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._losses import MULTINOMIAL_LOG_LOSS, SOFTMAX_QUADRATIC, SQUARED_ERROR
from cgd._reductions.curvature import (
    Gram,
    GramReduction,
    convert_to_class_curvatures,
    weight_by_class,
)
from cgd._reductions.derivatives import LossGradient
from cgd._reductions.executor import CombinedReduction, Executor, MappedReduction
from cgd._reductions.moments import Moments, MomentsReduction
from cgd._solvers.newton.inverse import (
    CenteredInverse,
    Inverse,
    create_centered_inverse,
    drop_small_weights,
    invert_gram,
    invert_hessian,
)
from cgd._solvers.newton.objective import SmoothObjective
from cgd._types import Array

MAX_FACTORIZED_COLUMNS = 4096
MAX_FACTORIZATION_PASSES = 60
MIN_SAMPLED_WORK = 2e9  # multiply-adds of all classes' Gram matrices
SAMPLED_ROWS_PER_COLUMN = 3
DIAGONAL_FRACTION = 0.02  # that is added to a sampled Gram matrix
# Without a penalty, how far the Hessian is assumed to stay above its preconditioner.
BLOCK_CONDITION, DIAGONAL_CONDITION = 1e4, 1e12
SPARSE_DIAGONAL_FRACTION = 0.02
MAX_ITERATIONS = 2000


def can_factorize(objective: SmoothObjective) -> bool:
    """Return whether one output's Hessian is worth factorizing."""
    d, is_sparse = len(objective.center), objective.executor.dataset.X.is_sparse
    pass_seconds = 1e-4 + objective.overview.stored_count * (1.5e-9 if is_sparse else 3e-10)
    is_fast = d * d * (1e-8 + d * 1e-11) < MAX_FACTORIZATION_PASSES * pass_seconds
    return d <= MAX_FACTORIZED_COLUMNS and (is_fast or not objective.penalty.l2)


def compute_dot(a: Array, b: Array) -> float:
    return float(np.einsum("kj,kj", a, b))


class Preconditioner(NamedTuple):
    inverses: list[Inverse]  # one for each output, or one for all
    condition: float
    is_softmax: bool  # whose outputs can all shift together, which the steps must not do

    @property
    def is_singular(self) -> bool:
        return any(inverse.is_singular for inverse in self.inverses)

    def apply(self, gradient: Array) -> Array:
        if len(self.inverses) == 1:
            step = self.inverses[0].apply(gradient)
        else:
            pairs = zip(self.inverses, gradient, strict=True)
            step = np.concatenate([inverse.apply(row[None]) for inverse, row in pairs])
        if self.is_softmax:
            step -= step.mean(axis=0)
        return step


def _compute_diagonal(objective: SmoothObjective, moments: Moments) -> Array:
    squares = moments.compute_mean_squares(objective.fit_intercept)
    return squares * (moments.total_weight / objective.total_weight)


def _invert_diagonal(objective: SmoothObjective, moments: Moments) -> CenteredInverse:
    diagonal = _compute_diagonal(objective, moments)
    if objective.executor.dataset.X.is_sparse and objective.penalty.l2:
        # The penalty's equal eigenvalues then stay clustered.
        diagonal = diagonal * SPARSE_DIAGONAL_FRACTION
    diagonal = diagonal + objective.penalty.column_strengths
    inverse = np.divide(1, diagonal, out=np.zeros(len(diagonal)), where=diagonal > 0)
    solve = functools.partial(np.multiply, inverse)
    return create_centered_inverse(objective, moments.mean, moments.total_weight, solve)


def _sample_by_weight(count: int, backend: Backend, dataset: Dataset) -> Dataset:
    """Return about `count` rows whose weighted sums estimate those of all rows."""
    weights, step = dataset.get_weights(), dataset.total_weight / count
    totals = np.cumsum(np.minimum(weights, step))
    rows = np.unique(totals.searchsorted(np.arange(min(step, totals[-1]) / 2, totals[-1], step)))
    return dataset.take_rows(rows).with_weights(np.maximum(weights[rows], step))


def create_preconditioner(
    objective: SmoothObjective, rows: Executor, is_rough: bool
) -> Preconditioner:
    """A softmax gets a factorization for each class, or if `is_rough`, one for all."""
    is_softmax, d = objective.loss is MULTINOMIAL_LOG_LOSS, objective.column_count
    count = objective.overview.target_sums.shape[1]
    rows = rows.map(convert_to_class_curvatures) if is_softmax else rows

    def measure_columns() -> Moments:
        weighted = rows.map(functools.partial(weight_by_class, None)) if is_softmax else rows
        return weighted.map(drop_small_weights).reduce(MomentsReduction())

    if not (is_softmax and can_factorize(objective)):
        diagonal = _invert_diagonal(objective, measure_columns())
        return Preconditioner([diagonal], DIAGONAL_CONDITION, is_softmax)
    is_costly = objective.overview.stored_count * d * count > MIN_SAMPLED_WORK
    is_sampled = is_costly and rows.is_local and not rows.dataset.X.is_sparse
    is_sampled &= objective.overview.row_count > 2 * SAMPLED_ROWS_PER_COLUMN * d
    weightings = [
        functools.partial(weight_by_class, k) for k in ([None] if is_rough else range(count))
    ]
    reduction = GramReduction(objective.center)
    grams: list[Gram | None] = [None] * len(weightings)
    if not rows.is_local:  # one pass serves all classes
        grams = rows.reduce(
            CombinedReduction(tuple(MappedReduction(w, reduction) for w in weightings))
        )
    ridge = DIAGONAL_FRACTION * _compute_diagonal(objective, measure_columns()) if is_sampled else 0
    inverses: list[Inverse] = []
    for weighting, gram in zip(weightings, grams, strict=True):
        weighted, block = rows.map(weighting), None
        if is_sampled:
            sample_count = max(1000, SAMPLED_ROWS_PER_COLUMN * d)
            sample = weighted.map(functools.partial(_sample_by_weight, sample_count))
            block = invert_gram(objective, sample.reduce(reduction).numeric, ridge)
        inverse = block or invert_hessian(objective, weighted, may_fail=False, gram=gram)
        assert inverse is not None
        inverses.append(inverse)
    return Preconditioner(inverses, BLOCK_CONDITION, is_softmax)


class MatrixFreeHessian(NamedTuple):
    objective: SmoothObjective
    rows: Executor
    preconditioner: Preconditioner

    def multiply(self, direction: Array) -> Array:
        """Return minus the product with the Hessian."""
        is_softmax, objective = self.preconditioner.is_softmax, self.objective
        loss = SOFTMAX_QUADRATIC if is_softmax else SQUARED_ERROR
        sums = self.rows.reduce(LossGradient(loss, direction, objective.shift))[1]
        sums *= 1 / objective.total_weight
        sums[:, -1] *= objective.fit_intercept
        if objective.penalty.l2:
            objective.penalty.subtract_gradient(sums, direction)
        return sums

    def _bound_remainder(self, residual: Array, dot: float) -> float:
        """Bound rᵀH⁻¹r, given that product `dot` for the preconditioner."""
        bound, penalty = self.preconditioner.condition * dot, self.objective.penalty
        if not np.min(penalty.column_strengths) > 0:
            return bound
        terms, inverse, intercept = residual[:, :-1], self.preconditioner.inverses[0], 0.0
        if isinstance(inverse, CenteredInverse):
            terms = terms - residual[:, -1:] * inverse.means
            intercept = float(np.sum(residual[:, -1] ** 2)) * inverse.intercept_inverse
        return min(bound, dot + intercept + compute_dot(terms, terms / penalty.column_strengths))

    def solve(self, gradient: Array, reduction: float, threshold: float) -> tuple[Array, float]:
        """Return a step, and a bound on how far gradient · step is below the exact decrement.

        It stops when the squared residual has fallen to the fraction `reduction`, except that a
        decrement below `threshold` is refined until the bound is below it too.
        """
        step, residual = np.zeros(gradient.shape), gradient.copy()
        if self.preconditioner.is_softmax:
            residual -= residual.mean(axis=0)
        direction = self.preconditioner.apply(residual)
        initial_dot = dot = compute_dot(residual, direction)
        decrement = 0.0
        for iteration in range(MAX_ITERATIONS):
            is_reduced = dot <= reduction * initial_dot
            if decrement + dot <= threshold and (is_reduced or reduction >= 1e-3):
                bound = self._bound_remainder(residual, abs(dot))
                if decrement + bound <= threshold:
                    return (step if iteration else 0 * step), bound
            if (is_reduced and decrement > threshold) or dot <= 1e-28 * initial_dot:
                break
            product = self.multiply(direction)
            if not (curvature := -compute_dot(direction, product)) > 0:
                step = step if iteration else direction
                break
            length = dot / curvature
            decrement += length * dot
            step += length * direction
            product *= length
            residual += product
            preconditioned, previous_dot = self.preconditioner.apply(residual), dot
            dot = compute_dot(residual, preconditioned)
            direction *= dot / previous_dot
            direction += preconditioned
        return step, self._bound_remainder(residual, abs(dot))
