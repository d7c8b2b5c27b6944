"""Mini-batch training of a network by SGD or Adam."""

import functools
import math

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import Backend, MLPOptimizerConfig, MLPState
from cgd._data.dataset import Dataset
from cgd._data.transforms import AffineTransform
from cgd._losses import ClassificationLoss
from cgd._reductions.derivatives import check_finite_rows
from cgd._solvers.divergence import DivergenceMonitor
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationResult, Solver, SolverStatus
from cgd._solvers.mlp_rows import LocalRows, Rows
from cgd._types import Array

PLATEAU_LOSS = 0.98  # of the loss of a constant; above it, a network is on its initial plateau
MAX_PLATEAU_STEPS = 5000  # during which the plateau does not count as a stall
NORM_SAMPLE_ROWS = 256
REGRESSION_L2, CLASSIFICATION_L2 = 0.05, 0.005  # the largest automatic values


def estimate_mean_squared_norm(dataset: Dataset, transform: AffineTransform) -> float:
    with np.errstate(over="ignore"):
        norms = dataset.sample_rows(NORM_SAMPLE_ROWS).X.compute_squared_row_norms(*transform)
        return float(norms.mean())


class BackpropagationSolver(Solver):
    min_rate_multiplier = 0.05
    exceeded_stable_rate = False
    monotone_objective: float | None = None
    has_left_plateau = False
    step_weight = 1  # the mini-batch steps that one step is worth

    def __init__(
        self,
        backend: Backend,
        rows: Rows,
        layout: MLPLayout,
        config: MLPOptimizerConfig,
        state: MLPState,
        history: TrainingHistory,
        learning_rate: float,
        l2: float | None,
    ) -> None:
        """An `l2` of None is automatic."""
        self.backend, self.rows, self.layout, self.config = backend, rows, layout, config
        self.dataset = rows.dataset
        self.state, self.losses, self.l2 = state, history.losses, l2
        self.learning_rate = learning_rate
        self.gradient_scale = history.compute_gradient_scale(config.batch_size)
        self.kernel = rows.create_kernel(state)

    def run_epoch(self, key: int, rate_multiplier: float) -> float:
        l2 = self._choose_l2() if self.l2 is None else self.l2
        rate = self.learning_rate * rate_multiplier
        return self.kernel.run_epoch(key, rate, self.gradient_scale, l2)

    @functools.cached_property
    def constant_loss(self) -> float:
        return self.rows.constant_loss

    @property
    def penalty_divisor(self) -> int:
        """Deep networks need larger weights, and so does a sigmoid, whose derivative is ≤ 1/4."""
        depth = max(1, len(self.layout.sizes) - 2)
        return depth**2 * (16 if self.layout.activation == "sigmoid" else 1)

    def _choose_l2(self) -> float:
        """Return a penalty that grows with the columns for each row, and falls with the loss.

        It is 0 until the loss is below a constant's, so that the weights can leave zero.
        """
        if not self.losses or not self.losses[-1] < self.constant_loss:
            return 0.0
        d, relative_loss = self.dataset.column_count, self.losses[-1] / self.constant_loss
        overfitting_risk = min(1, d / 10, 30 * d / self.rows.weighted_row_count) ** 2
        l2 = (
            CLASSIFICATION_L2 if isinstance(self.config.loss, ClassificationLoss) else REGRESSION_L2
        )
        l2 = l2 / self.penalty_divisor * overfitting_risk * relative_loss
        return l2 * min(1, 3 * (1 - relative_loss))

    def get_parameters(self) -> Array:
        return self.layout.allocate_parameters(self.state.parameters.dtype, self.state.parameters)

    def set_parameters(self, parameters: Array) -> None:
        self.state.parameters[:] = parameters

    def compute_validation_loss(self, validation: Rows, parameters: Array) -> float:
        return validation.compute_loss(parameters)

    def compute_objective(self, dataset: Dataset, parameters: Array) -> float:
        if not np.isfinite(parameters).all():  # a saturated network can still have a finite loss
            return math.inf
        return LocalRows(self.backend, dataset, self.layout, self.config).compute_loss(parameters)

    def create_divergence_monitor(self, history: TrainingHistory) -> DivergenceMonitor | None:
        if not isinstance(self.rows, LocalRows):  # whose kernel checks for itself
            return None
        if self.config.sampling == "draw":  # some rows may never be drawn
            check_finite_rows(self.backend, self.dataset)
        return DivergenceMonitor(self, history)

    def estimate_stable_rate(self) -> float:
        if self.state.second_moment is not None:
            return min(self.learning_rate / 10, 1e-3)
        squared_norm = estimate_mean_squared_norm(self.dataset, self.config.transform)
        return min(self.learning_rate / 10, 0.1 * (1 - self.config.momentum) / (squared_norm + 1))

    def assess_epoch(self, loss: float, tol: float | None) -> IterationResult:
        self.has_left_plateau = loss < PLATEAU_LOSS * self.constant_loss or self.constant_loss == 0
        if (
            not self.has_left_plateau
            and self.state.step_count * self.step_weight < MAX_PLATEAU_STEPS
        ):
            return IterationResult(loss, -math.inf)
        threshold = (tol or 0) * (self.constant_loss or 1)
        return IterationResult(loss, threshold, tol is not None and loss <= threshold / 10)

    def is_successful(self, status: SolverStatus) -> bool:
        has_stalled = status in (SolverStatus.STALLED, SolverStatus.EARLY_STOPPED)
        return status is SolverStatus.CONVERGED or (has_stalled and self.has_left_plateau)
