"""Every loss in NumPy, for linear models and networks. src/loss.pxd states the same ones."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cgd._types import Array

MAX_EXPONENT = 400  # at which exponentials saturate
MAX_OFFSET = 200  # under a log link, in the same exponents


def bounded_exp(z: Array) -> Array:
    return np.exp(np.minimum(z, MAX_EXPONENT if z.itemsize == 8 else 60))


def sigmoid(z: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-z))


def log_sigmoid(z: Array) -> Array:
    return -np.logaddexp(0, -z)


def log_softmax(z: Array) -> Array:
    z = z - z.max(axis=1, keepdims=True)
    return z - np.log(np.exp(z).sum(axis=1, keepdims=True))


class Loss(ABC):
    """Arrays have shape (row_count, output_count), and `raw` is the model's last sum."""

    name: ClassVar[str]  # in the kernels and in pickles
    parameter = smoothing = 0.0
    is_convex = True

    @abstractmethod
    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        """Return the loss of each output, and its negative derivative by `raw`."""

    def compute_curvatures(self, raw: Array, y: Array, weights: Array) -> Array:
        """Return the weighted second derivatives, which are never negative."""
        return np.broadcast_to(weights, raw.shape)

    def compute_scores(self, raw: Array, y: Array) -> tuple[Array, Array]:
        """Return the negative derivatives, and a likelihood's expected curvatures."""
        return self.compute_derivatives(raw, y)[1], np.ones(1)

    def apply_inverse_link(self, raw: Array) -> Array:
        """Return the predicted mean of y."""
        return raw

    def apply_link(self, mean: Array) -> Array:
        return mean

    def __reduce__(self) -> tuple[object, ...]:
        if self.parameter:
            return type(self), (self.parameter, self.smoothing)[: 1 + bool(self.smoothing)]
        return create_loss, (self.name,)

    def bound_slopes(self, mean_loss: float) -> float:
        """Bound the root mean square derivative of any output, given the mean loss."""
        return math.inf

    def check_targets(self, y: Array) -> None:  # noqa: B027
        """Raise for a target outside the loss's domain."""

    def measure_changes(self, changes: Array, curvatures: Array) -> Array:
        """Bound the change in the logarithm of each curvature, for these changes of `raw`."""
        return changes

    def sum_targets(self, y: Array, weights: Array | None, offset: Array | None) -> Array:
        """Return the two rows of mergeable sums that `estimate_constant` needs."""
        total = len(y) if weights is None else weights.sum(dtype=float)
        sums = y.sum(0, float) if weights is None else np.einsum("i,ik", weights, y, dtype=float)
        return np.array([sums, np.full(len(sums), total)])

    def estimate_constant(self, sums: Array) -> Array:
        """Return the raw prediction that ignores the inputs and fits the mean."""
        return self.apply_link(sums[0] / sums[1])

    def locate_targets(self, y: Array, weights: Array | None) -> Array:
        """Return the best raw prediction that ignores the inputs, or one close to it."""
        return self.apply_link(np.average(y, axis=0, weights=weights))

    def compute_constant_loss(self, y: Array, sample_weight: Array | None) -> float:
        """Return the mean loss of that prediction."""
        y = y.astype(np.float64)
        losses = self.compute_derivatives(self.locate_targets(y, sample_weight)[None], y)[0]
        return float(np.average(losses, axis=0, weights=sample_weight).sum())


class SquaredError(Loss):
    name = "squared_error"

    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        residuals = y - raw
        return residuals**2 / 2, residuals

    def measure_changes(self, changes: Array, curvatures: Array) -> Array:
        return 0 * changes

    def bound_slopes(self, mean_loss: float) -> float:
        return math.sqrt(2 * mean_loss)


@dataclass(frozen=True)
class TweedieLoss(Loss):
    """Half the unit deviance under a log link. `parameter` is the power: Poisson 1, Gamma 2."""

    name = "tweedie"
    parameter: float

    @property
    def is_convex(self) -> bool:  # type: ignore[override]
        return self.parameter <= 2

    def _compute_terms(self, raw: Array, y: Array) -> tuple[Array, Array]:
        power = self.parameter
        return bounded_exp((2 - power) * raw), y * bounded_exp((1 - power) * raw)

    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        (a, b), p, y = self._compute_terms(raw, y), self.parameter, y.astype(np.float64)
        log_ratio, saturated = raw - np.log(y.clip(1e-307)), y ** (2 - p)
        first = log_ratio if p == 2 else (a - saturated) / (2 - p)
        second = y * log_ratio if p == 1 else (b - saturated) / (1 - p)
        return first - second + 0 * raw, b - a

    def compute_curvatures(self, raw: Array, y: Array, weights: Array) -> Array:
        (a, b), p = self._compute_terms(raw, y), self.parameter
        return weights * np.maximum((2 - p) * a + (p - 1) * b, 0.01 * a * (p > 2))

    def compute_scores(self, raw: Array, y: Array) -> tuple[Array, Array]:
        a, b = self._compute_terms(raw, y)
        return b - a, a

    def apply_inverse_link(self, raw: Array) -> Array:
        return bounded_exp(raw)

    def apply_link(self, mean: Array) -> Array:
        return np.log(np.maximum(mean, 1e-300))

    def check_targets(self, y: Array) -> None:
        allows_zero = self.parameter < 2
        if len(y) and not (y.min() >= 0 if allows_zero else y.min() > 0):
            for row, k in np.argwhere(y < 0 if allows_zero else y <= 0)[:1]:
                family = {1.0: "Poisson loss", 2.0: "Gamma loss"}.get(self.parameter)
                raise ValueError(
                    f"y must be {'0 or more' if allows_zero else 'above 0'} for the "
                    f"{family or f'Tweedie loss of power {self.parameter:g}'}, but is "
                    f"{y[row, k]:g} at row {row}, counting from 0."
                )

    def sum_targets(self, y: Array, weights: Array | None, offset: Array | None) -> Array:
        if offset is None:
            return super().sum_targets(y, weights, None)
        limit = MAX_OFFSET / max(1, self.parameter - 1)
        for row, k in np.argwhere(np.abs(offset) > limit)[:1]:
            raise ValueError(
                f"offset is {offset[row, k]:g} at row {row}, and its limit is ±{limit:g}. It is "
                "added to the logarithm of the mean, so pass log(exposure), not the exposure."
            )
        terms = self._compute_terms(offset.astype(float), y)[::-1]
        return np.array([super().sum_targets(term, weights, None)[0] for term in terms])


@dataclass(frozen=True)
class HuberLoss(Loss):
    """r² / 2 up to |r| = `parameter`, and linear beyond it.

    There the curvature is `smoothing` times that of a quadratic upper bound, which damps Newton's
    method.
    """

    name = "huber"
    parameter: float
    smoothing: float = 0.0

    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        clipped = np.clip(y - raw, -self.parameter, self.parameter)
        return clipped * (y - raw - clipped / 2), clipped

    def compute_curvatures(self, raw: Array, y: Array, weights: Array) -> Array:
        ratios = np.maximum(np.abs(y - raw) / self.parameter, 1)
        return weights * np.where(ratios > 1, self.smoothing / ratios, 1)

    def locate_targets(self, y: Array, weights: Array | None) -> Array:
        return PinballLoss(0.5).locate_targets(y, weights)

    def measure_changes(self, changes: Array, curvatures: Array) -> Array:
        return changes * (50 / self.parameter)  # few rows cross the threshold


@dataclass(frozen=True)
class PinballLoss(Loss):
    """`parameter` is the quantile.

    With `smoothing` μ, |r| becomes its logarithmic barrier: min t - μ log(t² - r²), up to a
    constant. The minimizer is then within μ / 2 of the minimum of the exact loss.
    """

    name = "pinball"
    parameter: float
    smoothing: float = 0.0

    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        r, tilt, mu = y - raw, self.parameter - 0.5, self.smoothing
        if not mu:
            return tilt * r + np.abs(r) / 2, tilt + np.sign(r) / 2
        t = mu + np.hypot(mu, r)
        return tilt * r + (t - 2 * mu - mu * np.log(t / (2 * mu))) / 2, tilt + r / t / 2

    def compute_curvatures(self, raw: Array, y: Array, weights: Array) -> Array:
        norms = np.hypot(mu := self.smoothing, y - raw)
        return weights * mu / (2 * norms * (mu + norms))

    def locate_targets(self, y: Array, weights: Array | None) -> Array:
        return np.quantile(y, self.parameter, 0, method="inverted_cdf", weights=weights)

    def measure_changes(self, changes: Array, curvatures: Array) -> Array:
        mu = self.smoothing  # the bound holds by self-concordance
        return changes * np.sqrt(np.minimum(curvatures, 1 / (4 * mu)) / mu)


class ClassificationLoss(Loss):
    MIN_PROBABILITY = 1e-300

    @abstractmethod
    def compute_log_probabilities(self, raw: Array) -> Array:
        """Return them for mutually exclusive classes, with shape (row_count, class_count)."""

    def apply_inverse_link(self, raw: Array) -> Array:
        return sigmoid(raw)

    def bound_slopes(self, mean_loss: float) -> float:
        return math.sqrt(0.41 * mean_loss)  # since (1 - p)² ≤ -0.41 log p

    def apply_link(self, mean: Array) -> Array:
        positive, negative = np.log(np.maximum([mean, 1 - mean], self.MIN_PROBABILITY))
        return positive - negative


class BinaryLogLoss(ClassificationLoss):
    name = "binary_log_loss"

    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        losses = -y * log_sigmoid(raw) - (1 - y) * log_sigmoid(-raw)
        return losses, y * sigmoid(-raw) - (1 - y) * sigmoid(raw)

    def compute_curvatures(self, raw: Array, y: Array, weights: Array) -> Array:
        return weights * sigmoid(raw) * sigmoid(-raw)

    def compute_scores(self, raw: Array, y: Array) -> tuple[Array, Array]:
        positive, negative = sigmoid(raw), sigmoid(-raw)
        return y * negative - (1 - y) * positive, positive * negative

    def compute_log_probabilities(self, raw: Array) -> Array:
        return log_sigmoid(np.concatenate([-raw, raw], axis=1))


class SigmoidSquaredError(ClassificationLoss):
    name = "sigmoid_squared_error"

    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        mean = sigmoid(raw)
        return (y - mean) ** 2 / 2, (y - mean) * mean * (1 - mean)

    def compute_log_probabilities(self, raw: Array) -> Array:
        return log_softmax(log_sigmoid(raw))


class MultinomialLogLoss(ClassificationLoss):
    name = "multinomial_log_loss"

    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        log_probabilities = log_softmax(raw)
        return -y * log_probabilities, y - np.exp(log_probabilities)

    def compute_curvatures(self, raw: Array, y: Array, weights: Array) -> Array:
        """Return the probabilities p, unweighted. A row's Hessian is diag(p) - p pᵀ."""
        return self.apply_inverse_link(raw)

    def compute_log_probabilities(self, raw: Array) -> Array:
        return log_softmax(raw)

    def apply_inverse_link(self, raw: Array) -> Array:
        return np.exp(log_softmax(raw))

    def apply_link(self, mean: Array) -> Array:
        return np.log(np.maximum(mean, self.MIN_PROBABILITY))


class SoftmaxQuadratic(Loss):
    """rawᵀ (diag(y) - y yᵀ) raw / 2, whose gradient is a product with the softmax's Hessian."""

    name = "softmax_quadratic"

    def compute_derivatives(self, raw: Array, y: Array) -> tuple[Array, Array]:
        centered = raw - (y * raw).sum(axis=1, keepdims=True)
        return y * centered**2 / 2, -y * centered


SQUARED_ERROR, SIGMOID_SQUARED_ERROR = SquaredError(), SigmoidSquaredError()
BINARY_LOG_LOSS, MULTINOMIAL_LOG_LOSS = BinaryLogLoss(), MultinomialLogLoss()
SOFTMAX_QUADRATIC = SoftmaxQuadratic()


def create_loss(name: str, parameter: float = 0.0) -> Loss:
    """Losses without a parameter are singletons."""
    for loss_type in TweedieLoss, HuberLoss, PinballLoss:
        if loss_type.name == name:
            return loss_type(parameter)
    losses = SQUARED_ERROR, SIGMOID_SQUARED_ERROR, BINARY_LOG_LOSS, MULTINOMIAL_LOG_LOSS
    return next(loss for loss in (*losses, SOFTMAX_QUADRATIC) if loss.name == name)
