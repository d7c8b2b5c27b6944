"""A linear model's mean loss plus its penalty, over the rows of an executor."""

import functools

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._data.transforms import AffineTransform
from cgd._linalg import compute_row_dots
from cgd._losses import Loss
from cgd._penalties import Penalty
from cgd._reductions.derivatives import LossGradient
from cgd._reductions.executor import Executor, FunctionReduction
from cgd._reductions.moments import Moments
from cgd._types import EPS, Array

MAX_UNSHIFTED_MEAN = 100  # in standard deviations, beyond which passes subtract a column's mean


def propagate_column_errors(coefficients: Array, column_errors: Array) -> Array:
    """Return the error in each output's predictions, for independent errors in the columns."""
    errors = coefficients[:, :-1] * column_errors
    return np.sqrt(compute_row_dots(errors, errors))


def _get_weighted_targets(backend: Backend, dataset: Dataset) -> Array:
    """Return [y, sample_weight] of the rows of positive weight."""
    rows = np.column_stack([dataset.targets, dataset.get_weights()])
    return rows[rows[:, -1] > 0]


class LinearObjective:
    """Its coefficients, shape (output_count, column_count + 1), act on columns after `transform`.

    Without an intercept, means are zero and variances are mean squares.
    """

    def __init__(
        self,
        executor: Executor,
        moments: Moments,
        loss: Loss,
        penalty: Penalty,
        fit_intercept: bool,
    ) -> None:
        self.executor, self.moments, self.loss, self.penalty = executor, moments, loss, penalty
        self.fit_intercept, d = fit_intercept, executor.dataset.column_count
        mean = moments.mean if fit_intercept else np.zeros_like(moments.mean)
        with np.errstate(over="ignore"):
            variance = moments.compute_mean_squares(fit_intercept)
            self.rounding_error = (100 * EPS) ** 2 * variance[d:] + (EPS * mean[d:]) ** 2
        self.check_finite(variance)
        self.mean, self.variance, self.target_mean = mean[:d], variance[:d], mean[d:]
        self.constant_loss, deviation = variance[d:] / 2, np.sqrt(self.variance)
        is_shifted = (np.abs(self.mean) > MAX_UNSHIFTED_MEAN * deviation) & (deviation > 0)
        self.transform = AffineTransform(self.mean * is_shifted if is_shifted.any() else None)
        self.transformed_mean = self.mean * ~is_shifted
        # Rounding errors of each column: in the arithmetic of a pass, and in its stored values.
        self.arithmetic_error = 8 * EPS * np.hypot(deviation, self.transformed_mean)
        self.value_error = np.hypot(2 * self.arithmetic_error, EPS * self.mean)

    @functools.cached_property
    def robust_constant_loss(self) -> Array:
        """`constant_loss` from the median of the rows' nonzero losses. It gathers all of y."""
        rows = self.executor.reduce(
            FunctionReduction[Array](_get_weighted_targets, lambda a, b: np.vstack([a, b]))
        )
        y, weights = rows[:, :-1], rows[:, -1:] * (len(rows) / self.moments.total_weight)
        losses = weights * (y - np.median(y, axis=0) * self.fit_intercept) ** 2 / 2
        medians = np.ma.median(np.ma.masked_equal(losses, 0), axis=0).filled(0)
        return np.minimum(medians, self.constant_loss)

    def check_finite(self, values: Array) -> None:
        if not np.isfinite(values).all():
            self.executor.dataset.raise_nonfinite_error()

    def evaluate(self, coefficients: Array, uses_targets: bool = True) -> tuple[Array, Array]:
        """Return each output's objective, and its negative gradient, in one pass."""
        reduction = LossGradient(self.loss, coefficients, self.transform.shift, uses_targets)
        values, negative_gradient = self.executor.reduce(reduction)
        values /= self.moments.total_weight
        negative_gradient *= 1 / self.moments.total_weight
        if self.penalty.l2:
            values += self.penalty.compute_values(coefficients)
            self.penalty.subtract_gradient(negative_gradient, coefficients)
        self.check_finite(values)
        return values, negative_gradient

    def multiply_by_hessian(self, directions: Array) -> tuple[Array, Array]:
        """Return pᵀHp and -Hp for each row p of `directions`. The loss must be quadratic."""
        values, negative_products = self.evaluate(directions, uses_targets=False)
        return 2 * values, negative_products
