"""Detection of divergence, as opposed to the noise of stochastic steps."""

import math
from typing import NoReturn, Protocol

import numpy as np

from cgd._data.dataset import Dataset
from cgd._exceptions import create_divergence_error
from cgd._solvers.history import TrainingHistory
from cgd._types import Array

# Multiples of the objective at the initial parameters or at zero, whichever is larger.
MAX_EPOCH_LOSS = 1e6
MAX_FINAL_OBJECTIVE = 100
MAX_INCREASE = 1e-6
MAX_SAMPLE_OBJECTIVE = 1.5  # above which all rows are checked
MAX_UNSAMPLED_ELEMENTS = 1 << 16


class MonitoredSolver(Protocol):
    dataset: Dataset
    learning_rate: float
    exceeded_stable_rate: bool  # so a sample of the rows may not show the divergence
    monotone_objective: float | None  # of the last epoch, if each epoch must lower it

    def get_parameters(self) -> Array: ...
    def compute_objective(self, dataset: Dataset, parameters: Array) -> float: ...
    def estimate_stable_rate(self) -> float: ...


class DivergenceMonitor:
    """Evaluates the objective on a sample of rows, and confirms divergence on all of them."""

    def __init__(self, solver: MonitoredSolver, history: TrainingHistory) -> None:
        self.solver, self.history, self.start = solver, history, solver.get_parameters()
        self.sample = dataset = solver.dataset
        if dataset.X.stored_count > MAX_UNSAMPLED_ELEMENTS:
            self.sample = dataset.sample_rows(min(256, 8 + dataset.row_count // 128))
        self.min_objective, self.max_multiplier = math.inf, 0.0
        self._measure_reference()

    def _measure_reference(self) -> None:
        zeros = np.zeros_like(self.start)
        at_zero = self.initial = self.solver.compute_objective(self.sample, zeros)
        if self.start.any():
            self.initial = self.solver.compute_objective(self.sample, self.start)
        if not math.isfinite(at_zero + self.initial):
            self.solver.dataset.raise_nonfinite_error()
        # Only the first call's start counts, or the reference would follow a slow divergence.
        self.reference = max(at_zero, self.history.reference_loss or self.initial)

    def _check_limit(self, value: float, reference_ratio: float, initial_ratio: float) -> None:
        while not value <= max(reference_ratio * self.reference, initial_ratio * self.initial):
            if self.sample is self.solver.dataset:
                self._raise_divergence_error()
            self.sample = self.solver.dataset
            self._measure_reference()

    def check_epoch(self, loss: float, rate_multiplier: float) -> None:
        self.max_multiplier = max(self.max_multiplier, rate_multiplier)
        self._check_limit(loss, MAX_EPOCH_LOSS, MAX_EPOCH_LOSS)
        if (objective := self.solver.monotone_objective) is not None:
            self._check_limit(objective - self.min_objective, MAX_INCREASE, MAX_INCREASE)
            self.min_objective = min(self.min_objective, objective)

    def check_final_parameters(self) -> None:
        solver, parameters = self.solver, self.solver.get_parameters()
        limit = MAX_SAMPLE_OBJECTIVE * self.reference
        needs_all_rows = self.sample is solver.dataset or solver.exceeded_stable_rate
        if needs_all_rows or not solver.compute_objective(self.sample, parameters) <= limit:
            objective = solver.compute_objective(solver.dataset, parameters)
            self._check_limit(objective, MAX_FINAL_OBJECTIVE, 1 + MAX_INCREASE)
            self._check_limit(objective - self.min_objective, MAX_INCREASE, MAX_INCREASE)
        self.history.reference_loss = self.reference

    def _raise_divergence_error(self) -> NoReturn:
        epoch, multiplier = self.history.epoch_count, self.max_multiplier
        stable_rate = float(f"{self.solver.estimate_stable_rate() / max(1, multiplier):.2g}")
        rate = f"{self.solver.learning_rate:g}"
        rate += f" times the schedule's {multiplier:g}" * (multiplier > 1)
        raise_divergence_error(epoch, rate, stable_rate, np.array(self.history.losses))


def raise_divergence_error(epoch: int, rate: str, stable_rate: float, losses: Array) -> NoReturn:
    message = (
        f"Descent diverged in epoch {epoch}: learning_rate={rate} is too large for this data. "
        f"Try learning_rate={stable_rate:g}, or an estimator's learning_rate='auto'."
    )
    raise create_divergence_error(message, epoch, stable_rate, losses)
