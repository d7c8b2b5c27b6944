"""The state that the epoch loop carries from one call to the next."""

import math
from array import array
from dataclasses import dataclass, field

import numpy as np

from cgd._types import Array


@dataclass
class TrainingHistory:
    """Copies share the two curves, which only grow. Each copy owns the first entries of them."""

    seed: int
    losses: array[float] = field(default_factory=lambda: array("d"))
    validation_losses: array[float] = field(default_factory=lambda: array("d"))
    row_count: int = 0
    mean_weight: float = 0.0
    max_chunk_row_count: int = 0
    inverse_effective_sample_size: float = 0.0  # Σ s² / (Σ s)²
    reference_loss: float = 0.0  # that divergence is measured against
    rate_multiplier: float = 1.0  # of the adaptive schedule
    best_score: float = math.inf
    epochs_without_improvement: int = 0
    has_converged: bool = False
    epoch_count: int = 0
    validation_count: int = 0

    def copy(self) -> TrainingHistory:
        history = object.__new__(TrainingHistory)
        history.__dict__ = self.__dict__.copy()
        if len(self.losses) > self.epoch_count:  # a later call was rolled back
            history.losses = self.losses[: self.epoch_count]
            history.validation_losses = self.validation_losses[: self.validation_count]
        return history

    def resume(self, resets_schedule: bool) -> TrainingHistory:
        """Return a copy for the next call."""
        history = self.copy()
        history.has_converged = False
        if resets_schedule:
            history.rate_multiplier, history.best_score = 1.0, math.inf
            history.epochs_without_improvement = 0
        return history

    def record_loss(self, loss: float) -> None:
        self.losses.append(loss)
        self.epoch_count += 1

    def get_loss_curves(self) -> tuple[list[float], list[float]]:
        losses, validation_losses = self.losses[: self.epoch_count], self.validation_losses
        return losses.tolist(), validation_losses[: self.validation_count].tolist()

    def add_rows(self, row_count: int, total_weight: float, weights: Array | None = None) -> None:
        self.row_count += row_count
        row_fraction = row_count / self.row_count
        self.mean_weight += (total_weight / row_count - self.mean_weight) * row_fraction
        self.max_chunk_row_count = max(self.max_chunk_row_count, row_count)
        fraction, inverse_size = total_weight / self.row_count / self.mean_weight, 1 / row_count
        if weights is not None:
            inverse_size = float(np.square(weights / np.float64(total_weight)).sum())
        self.inverse_effective_sample_size *= (1 - fraction) ** 2
        self.inverse_effective_sample_size += fraction**2 * inverse_size

    @property
    def design_effect(self) -> float:
        """The factor by which the sample weights raise the variance of a batch's gradient."""
        return self.row_count * self.inverse_effective_sample_size

    def compute_gradient_scale(self, batch_size: int) -> float:
        """Return 1 / (m s̄), which turns a batch's weighted sum into its mean."""
        return 1 / (min(batch_size, self.max_chunk_row_count) * self.mean_weight)
