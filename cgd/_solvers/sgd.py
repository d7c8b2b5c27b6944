"""Mini-batch gradient descent on a linear model."""

import math

import numpy as np

from cgd._backends.protocol import Backend, SGDConfig, SGDState
from cgd._data.dataset import Dataset
from cgd._losses import SQUARED_ERROR
from cgd._penalties import Penalty
from cgd._reductions.derivatives import check_finite_rows, compute_mean_loss
from cgd._solvers.conjugate_gradient import Optimum
from cgd._solvers.divergence import DivergenceMonitor
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationResult, Solver
from cgd._solvers.step_size import estimate_stable_step_size
from cgd._types import Array

MAX_PATH_VALUES = 1 << 30
MIN_RELATIVE_DECREASE = 0.02  # the relative decrease of the suboptimality that counts as progress


class CoefficientPath:
    """The coefficients at the start, and after each epoch or each of its `step_count` steps."""

    def __init__(self, start: Array, epoch_count: int, step_count: int | None) -> None:
        self.step_count, self.length = step_count, 1
        capacity = 1 + epoch_count * (step_count or 1)
        if capacity * start.size > MAX_PATH_VALUES:
            raise ValueError(
                f"keep_path would store {capacity * start.size:,} numbers; the limit is "
                f"{MAX_PATH_VALUES:,}. Use keep_path='epoch', or fewer epochs."
            )
        self.values = np.empty((capacity, *start.shape), start.dtype)
        self.values[0] = start

    def get_step_buffer(self) -> Array | None:
        return self.values[self.length :] if self.step_count else None

    def record_epoch(self, coefficients: Array) -> None:
        self.length += self.step_count or 1
        self.values[self.length - 1] = coefficients

    def unpack_coefficients(self, target_shape: tuple[int, ...]) -> tuple[Array, Array]:
        values = self.values[: self.length] if target_shape else self.values[: self.length, 0]
        return values[..., :-1], values[..., -1]


def average_iterates(state: SGDState) -> Array:
    """Return the average of the iterates if there is one, or else a copy of the last."""
    if state.iterate_sum is not None and state.iterate_weight_sum:
        return state.iterate_sum / state.iterate_weight_sum
    return state.coefficients.copy()


class SGDSolver(Solver):
    """Each step subtracts learning_rate * gradient_scale times its batch's summed gradient."""

    path: CoefficientPath | None = None
    optimum: Optimum | None = None  # that convergence is measured against
    relative_suboptimality = math.inf
    monotone_objective: float | None = None

    def __init__(
        self,
        backend: Backend,
        dataset: Dataset,
        config: SGDConfig,
        state: SGDState,
        penalty: Penalty,
        learning_rate: float,
        gradient_scale: float,
    ) -> None:
        self.backend, self.dataset, self.config, self.state = backend, dataset, config, state
        self.penalty, self.learning_rate = penalty, learning_rate
        self.gradient_scale, self.exceeded_stable_rate = gradient_scale, config.momentum > 0
        self.kernel = backend.create_sgd_kernel(dataset, config, state)
        is_plain = not (config.momentum or config.clamps_step_size) and state.iterate_sum is None
        is_plain &= config.loss is SQUARED_ERROR
        self.is_monotone = is_plain and config.batch_size >= dataset.row_count

    def run_epoch(self, key: int, rate_multiplier: float) -> float:
        penalty = self.penalty.compute_total(self.state.coefficients) if self.is_monotone else 0
        step_size = self.learning_rate * rate_multiplier * self.gradient_scale
        buffer = self.path.get_step_buffer() if self.path else None
        loss, exceeded_stable_rate = self.kernel.run_epoch(key, step_size, buffer)
        self.exceeded_stable_rate |= exceeded_stable_rate
        if self.is_monotone:
            self.monotone_objective = loss + penalty
        if self.path:
            self.path.record_epoch(self.state.coefficients)
        if self.config.clamps_step_size and not math.isfinite(loss):
            self.dataset.raise_nonfinite_error()
        return loss

    def get_parameters(self) -> Array:
        return average_iterates(self.state)

    def set_parameters(self, parameters: Array) -> None:
        self.state.coefficients[:] = parameters
        if self.state.iterate_sum is not None:
            self.state.iterate_sum[:] = parameters * self.state.iterate_weight_sum

    def compute_loss(self, dataset: Dataset, parameters: Array) -> float:
        coefficients = self.config.transform.unscale_coefficients(parameters)
        return compute_mean_loss(self.backend, dataset, self.config.loss, coefficients)

    def compute_objective(self, dataset: Dataset, parameters: Array) -> float:
        coefficients = self.config.transform.unscale_coefficients(parameters)
        loss = compute_mean_loss(self.backend, dataset, self.config.loss, coefficients)
        return loss + self.penalty.compute_total(coefficients)

    def create_divergence_monitor(self, history: TrainingHistory) -> DivergenceMonitor | None:
        if self.config.clamps_step_size:
            return None
        if self.config.sampling == "draw":  # some rows may never be drawn
            check_finite_rows(self.backend, self.dataset)
        return DivergenceMonitor(self, history)

    def estimate_stable_rate(self) -> float:
        step_size = estimate_stable_step_size(self.backend, self.dataset, self.config)
        return step_size / self.gradient_scale

    def assess_epoch(self, loss: float, tol: float | None) -> IterationResult:
        if self.optimum is None or tol is None:
            return IterationResult(loss, 0.0)
        minimum, rounding_error, is_certified = self.optimum
        suboptimality = self.compute_objective(self.dataset, self.get_parameters()) - minimum
        self.relative_suboptimality = suboptimality = suboptimality / (
            minimum + rounding_error or 1
        )
        min_decrease = MIN_RELATIVE_DECREASE * (self.config.batch_size < self.dataset.row_count)
        # The other half is the optimum's error.
        has_converged = is_certified and suboptimality <= tol / 2
        return IterationResult(math.log(max(suboptimality, 1e-300)), min_decrease, has_converged)
