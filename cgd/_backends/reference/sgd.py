"""Gradient descent on a linear model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cgd._backends.protocol import SGDConfig, SGDState
from cgd._backends.reference.linear import differentiate_loss, evaluate_linear
from cgd._backends.reference.moments import compute_moments
from cgd._backends.reference.sampling import sample_batches
from cgd._data.dataset import Dataset
from cgd._losses import MULTINOMIAL_LOG_LOSS, SQUARED_ERROR
from cgd._types import Array


@dataclass
class ReferenceSGD:
    dataset: Dataset
    config: SGDConfig
    state: SGDState

    @np.errstate(all="ignore")
    def run_epoch(self, key: int, rate: float, path: Array | None) -> tuple[float, bool]:
        dataset, config = self.dataset, self.config
        X, s = dataset.X.shift_and_scale(*config.transform), dataset.get_weights()
        loss = weight = 0.0
        batches = sample_batches(dataset.row_count, config.batch_size, config.sampling, key)
        for i, B in enumerate(batches):
            loss += self.take_step(dataset.take_rows(np.array(B)), X[B], s[B], rate)
            weight += s[B].sum()
            if path is not None:
                path[i] = self.state.coefficients
        # Any step may have been unstable, which makes the caller check the result on all rows.
        return loss / (weight or 1), True

    def take_step(self, batch: Dataset, X: Any, s: Array, rate: Any) -> float:
        """w ← w + ρ Σ s [(y - h) x - l2 w], and its variants."""
        config, state, w = self.config, self.state, self.state.coefficients
        losses, direction = differentiate_loss(
            X, batch.y, s, config.loss, evaluate_linear(X, w.astype(float))
        )
        direction[:, -1] *= config.fit_intercept
        penalty = np.zeros(batch.column_count) if config.penalty is None else config.penalty
        if config.column_density is not None:
            penalty = penalty / config.column_density
            stored_weight = compute_moments(batch.X, s, 0 * penalty)[2]
            # Every row stores a shifted column.
            stored_weight[np.asarray(config.transform.shift) != 0] = s.sum()
            direction[:, :-1] -= stored_weight * penalty * w[:, :-1]
        if config.clamps_step_size:
            bounds = losses.sum() if config.loss is MULTINOMIAL_LOG_LOSS else losses
            bounds = bounds * (2 if config.loss is SQUARED_ERROR else 1)
            curvature = np.nan_to_num((direction**2).sum(axis=1) / bounds, posinf=0)
            curvature += s.sum() * penalty.max()
            rate = np.minimum(rate, (1 - config.momentum) / curvature)[:, None]
        if config.column_density is None:
            direction[:, :-1] -= s.sum() * penalty * w[:, :-1]
        step = rate * direction
        if state.velocity is not None:
            state.velocity[:] = step = step + config.momentum * state.velocity
        w += step
        state.step_count += 1
        if state.iterate_sum is not None:
            averaging_weight = state.step_count**3 if config.clamps_step_size else 1
            state.iterate_sum += averaging_weight * w
            state.iterate_weight_sum += averaging_weight
        return float(losses.sum())


def create_sgd_kernel(dataset: Dataset, config: SGDConfig, state: SGDState) -> ReferenceSGD:
    return ReferenceSGD(dataset, config, state)
