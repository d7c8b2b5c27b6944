"""Training under early_stopping="auto".

The first phase validates an exponential average of the parameters, under penalties proportional
to the noise that the validation loss implies. The second phase continues from the best average on
all rows, with a decaying learning rate.
"""

import math
from dataclasses import replace

import numpy as np

from cgd._losses import BinaryLogLoss, ClassificationLoss, MultinomialLogLoss
from cgd._solvers import linear_path
from cgd._solvers.backpropagation import PLATEAU_LOSS, BackpropagationSolver
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationConfig, IterationResult, SolverStatus, run_solver
from cgd._solvers.mlp_rows import LocalRows, Rows
from cgd._types import Array

INITIAL_INPUT_SCALE = 0.3  # multiplies the random weights of the first layer
AVERAGING_STEP_COUNT = 80
MIN_REGULARIZED_COLUMN_COUNT = 6  # networks with fewer inputs overfit little
LARGE_PARAMETER_COUNT = 50_000  # epochs of larger networks are costly, so they stop sooner
REFIT_STEP_COUNT = 3000  # the second phase is shortened beyond this
# Both penalties are multiples of the noise's standard deviation over the root of the row count.
GROUP_PENALTY = 0.07
L2_PENALTY = 0.01
CLASSIFICATION_NOISE = 3.5  # times the root of the loss
MIN_PRIOR = 1e-4


class AveragedBackpropagationSolver(BackpropagationSolver):
    """Reports an average of the parameters. An `l2` of None also adds a group lasso penalty."""

    min_validation_loss = math.inf
    epoch_count = best_epoch_count = 0

    def initialize_parameters(self, is_random: bool) -> None:
        layout, parameters, loss = self.layout, self.state.parameters, self.config.loss
        is_automatic, X = is_random and self.l2 is None, self.dataset.X
        self.has_linear_path = is_automatic and linear_path.supports_linear_path(layout, loss)
        self.regularization_fraction = min(1, X.column_count / MIN_REGULARIZED_COLUMN_COUNT) ** 3
        self.is_large = layout.size > LARGE_PARAMETER_COUNT
        if self.is_large and X.is_sparse and X.column_count > self.rows.weighted_row_count:
            self.regularization_fraction = 0  # word counts: many rare columns each carry signal
        layers = layout.split_layers(parameters)
        if is_automatic and layout.activation != "sigmoid" and len(layers) <= 3:
            layers[0] *= INITIAL_INPUT_SCALE**self.regularization_fraction
        if is_automatic and isinstance(loss, BinaryLogLoss | MultinomialLogLoss):
            layers[-1][-1] = loss.apply_link(self.rows.target_means.clip(MIN_PRIOR, 1 - MIN_PRIOR))
        if self.has_linear_path:
            linear_path.reserve_units(layout, parameters)
        self.average = super().get_parameters()

    def get_parameters(self) -> Array:
        return self.layout.allocate_parameters(self.average.dtype, self.average)

    def set_parameters(self, parameters: Array) -> None:
        self.state.parameters[:] = self.average[:] = parameters

    def run_epoch(self, key: int, rate_multiplier: float) -> float:
        first_step, penalty = self.state.step_count, self._compute_penalty_scale()
        rate = self.learning_rate * rate_multiplier
        l2 = L2_PENALTY * penalty if self.l2 is None else self.l2
        loss = self.kernel.run_epoch(key, rate, self.gradient_scale, l2)
        step_count = self.state.step_count - first_step
        self.epoch_count += 1
        with np.errstate(all="ignore"):  # the divergence check follows
            if penalty:
                group_step = GROUP_PENALTY * penalty * self.learning_rate * rate_multiplier
                self._shrink_inputs(group_step * step_count)
            fraction = min(0.5, step_count * self.step_weight / AVERAGING_STEP_COUNT)
            fraction = max(fraction, 2 / (self.epoch_count + 1))
            self.average += fraction * (self.state.parameters - self.average)
        return loss

    def _compute_penalty_scale(self) -> float:
        """Return 0 until the loss is below a constant's, so that the weights can leave zero."""
        if self.l2 is not None or not self.epoch_count or not self.losses[-1] < self.constant_loss:
            return 0.0
        noise = math.sqrt(min(self.min_validation_loss, self.constant_loss, 4 * self.losses[-1]))
        is_classification = isinstance(self.config.loss, ClassificationLoss)
        noise *= CLASSIFICATION_NOISE if is_classification else math.sqrt(2)
        noise *= min(1, 10 * (1 - self.losses[-1] / self.constant_loss))
        noise /= self.penalty_divisor
        return self.regularization_fraction * noise / math.sqrt(self.rows.weighted_row_count)

    def _shrink_inputs(self, step_size: float) -> None:
        """Take one implicit step on the sum of the norms of each input's first-layer weights."""
        weights = self.layout.split_layers(self.state.parameters)[0][:-1]
        norms = np.sqrt(np.einsum("ij,ij->i", weights, weights))[:, None] + 0.01
        if self.state.second_moment is None:
            weights /= 1 + step_size / (1 - self.config.momentum) / norms
        else:
            second_moments = self.layout.split_layers(self.state.second_moment)[0][:-1]
            divisors = np.sqrt(second_moments / (1 - 0.999**self.state.step_count)) + 1e-8
            weights *= divisors / (divisors + step_size / norms)

    def assess_validation(
        self, loss: float, training: IterationResult, tol: float | None
    ) -> IterationResult:
        if loss <= self.min_validation_loss:
            self.min_validation_loss, self.best_epoch_count = loss, self.epoch_count
        if training.min_improvement < 0:  # the training loss is still on its initial plateau
            return IterationResult(loss, training.min_improvement)
        threshold = max((tol or 0) * loss, training.min_improvement * (2 if self.is_large else 0.2))
        return IterationResult(loss, threshold, training.has_converged)

    def run_phases(
        self, validation: Rows, all_rows: Rows, config: IterationConfig, history: TrainingHistory
    ) -> SolverStatus:
        """Run both phases within `config.max_epochs`. `all_rows` includes `validation`."""
        status, linear_fraction = run_solver(self, config, history), 0.0
        self._end_validation()
        if status is SolverStatus.CANCELLED:
            return status
        if self.has_linear_path:
            ridge = self.rows.create_ridge_problem()
            linear_fraction = self._choose_linear_fraction(validation, ridge.solve())
        if self._refit(all_rows, config, history) is SolverStatus.CANCELLED:
            return SolverStatus.CANCELLED
        if linear_fraction:
            ridge += validation.create_ridge_problem()
            linear_path.embed_linear_model(
                self.layout, self.average, ridge.solve(), linear_fraction
            )
            loss = all_rows.compute_loss(self.average)
            self.has_left_plateau |= loss < PLATEAU_LOSS * self.constant_loss
            if self.state.second_moment is not None:  # zeros would amplify the next steps
                for layer in self.layout.split_layers(self.state.second_moment):
                    layer[layer == 0] = layer.max()
        return status

    def _end_validation(self) -> None:
        pass

    def _refit(
        self, all_rows: Rows, config: IterationConfig, history: TrainingHistory
    ) -> SolverStatus | None:
        best = self.best_epoch_count
        batch_count = all_rows.dataset.row_count / self.config.batch_size
        is_costly = self.is_large or not isinstance(all_rows, LocalRows)
        count = min(
            best, max(best // 3, 0 if is_costly else REFIT_STEP_COUNT // math.ceil(batch_count))
        )
        count = min(max(count, 2), config.max_epochs - self.epoch_count)
        if not count:
            return None
        stop, multiplier = history.epoch_count + count, config.compute_rate_multiplier(history)
        self.set_parameters(self.average)
        self.gradient_scale *= self.rows.total_weight / all_rows.total_weight
        self.rows, self.dataset = all_rows, all_rows.dataset
        self.kernel = all_rows.create_kernel(self.state)
        config = replace(config, max_epochs=count, tol=None, compute_validation_loss=None)
        config.schedule = lambda epoch: multiplier * min(1, 2 * (stop - epoch) / (count + 1))
        return run_solver(self, config, history)

    def _choose_linear_fraction(self, validation: Rows, linear: Array) -> float:
        """Return the minimizer of the validation loss, which is quadratic in the fraction."""
        losses = []
        for fraction in 0, 0.5, 1:
            parameters = self.get_parameters()
            linear_path.embed_linear_model(self.layout, parameters, linear, fraction)
            losses.append(validation.compute_loss(parameters))
        curvature = 4 * (losses[0] - 2 * losses[1] + losses[2])
        if not curvature > 0:
            return 0.0
        return min(1.0, max(0.0, 0.5 + (losses[0] - losses[2]) / curvature))
