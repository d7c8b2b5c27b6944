"""The epoch loop of every iterative solver: schedules, stopping, callbacks and progress."""

import contextlib
import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

lazy from tqdm.auto import tqdm

from cgd._random import splitmix
from cgd._solvers.divergence import DivergenceMonitor
from cgd._solvers.history import TrainingHistory
from cgd._types import Array
from cgd._validation import validate_float

ADAPTIVE_RATE_DECAY = 1 / 3


class SolverStatus(enum.Enum):
    CONVERGED = enum.auto()
    STALLED = enum.auto()  # the training loss stopped improving
    EARLY_STOPPED = enum.auto()  # the validation loss stopped improving
    MAX_ITERATIONS = enum.auto()
    CANCELLED = enum.auto()  # by the callback


class IterationResult(NamedTuple):
    score: float  # lower is better
    min_improvement: float  # of the score, for the epoch to count as progress
    has_converged: bool = False


class Solver(ABC):
    min_rate_multiplier = 1e-3  # at which the adaptive schedule ends

    @abstractmethod
    def run_epoch(self, key: int, rate_multiplier: float) -> float:
        """Make one pass with the random `key`, and return its mean loss."""

    @abstractmethod
    def get_parameters(self) -> Array:
        """Return a copy of the parameters that a model would have now."""

    @abstractmethod
    def set_parameters(self, parameters: Array) -> None: ...

    def create_divergence_monitor(self, history: TrainingHistory) -> DivergenceMonitor | None:
        return None

    def assess_epoch(self, loss: float, tol: float | None) -> IterationResult:
        return IterationResult(loss, 0.0)

    def assess_validation(
        self, loss: float, training: IterationResult, tol: float | None
    ) -> IterationResult:
        """Return the result of an epoch with this validation `loss` and `training` result."""
        return IterationResult(loss, (tol or 0) * loss, training.has_converged)

    def is_successful(self, status: SolverStatus) -> bool:
        return status is SolverStatus.CONVERGED


@dataclass(slots=True)
class IterationConfig:
    max_epochs: int
    schedule: str | Callable[[int], float] = "constant"
    cosine_period: int = 1
    tol: float | None = None
    max_epochs_without_improvement: int = 10
    compute_validation_loss: Callable[[Array], float] | None = None
    callback: Callable[[], object] | None = None
    verbose: bool = False

    def compute_rate_multiplier(self, history: TrainingHistory) -> float:
        epoch = history.epoch_count
        if callable(self.schedule):
            return validate_float(f"schedule({epoch})", self.schedule(epoch))
        if self.schedule == "invscaling":
            return 1 / math.sqrt(1 + epoch)
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * (epoch % self.cosine_period) / self.cosine_period)) / 2
        return history.rate_multiplier if self.schedule == "adaptive" else 1.0


@dataclass(slots=True)
class ConvergenceMonitor:
    """Applies the stopping criteria, and keeps the parameters of the lowest validation loss."""

    solver: Solver
    config: IterationConfig
    history: TrainingHistory
    min_validation_loss: float = math.inf
    best_parameters: Array | None = None
    is_last_epoch_best: bool = True

    def check_convergence(self, loss: float) -> SolverStatus | None:
        config, history = self.config, self.history
        result = self.solver.assess_epoch(loss, config.tol)
        if validate := config.compute_validation_loss:
            result = self.solver.assess_validation(self._validate(validate), result, config.tol)
        if result.has_converged:
            return SolverStatus.CONVERGED if self.is_last_epoch_best else SolverStatus.EARLY_STOPPED
        history.epochs_without_improvement += 1
        if result.score < history.best_score - result.min_improvement:
            history.best_score, history.epochs_without_improvement = result.score, 0
        if history.epochs_without_improvement < config.max_epochs_without_improvement:
            return None
        can_decay = history.rate_multiplier > self.solver.min_rate_multiplier
        if config.schedule == "adaptive" and can_decay:
            history.rate_multiplier *= ADAPTIVE_RATE_DECAY
            history.epochs_without_improvement = 0
            return None
        if config.tol is None or (config.schedule == "cosine" and not validate):
            return None  # a cosine schedule improves most in its last epochs
        return SolverStatus.EARLY_STOPPED if validate else SolverStatus.STALLED

    def _validate(self, compute_loss: Callable[[Array], float]) -> float:
        parameters = self.solver.get_parameters()
        loss = compute_loss(parameters)
        self.history.validation_losses.append(loss)
        self.history.validation_count += 1
        self.is_last_epoch_best = loss <= self.min_validation_loss
        if self.is_last_epoch_best:
            self.min_validation_loss, self.best_parameters = loss, parameters
        return loss


def run_solver(solver: Solver, config: IterationConfig, history: TrainingHistory) -> SolverStatus:
    divergence = solver.create_divergence_monitor(history)
    convergence, status = ConvergenceMonitor(solver, config, history), None
    can_stop = config.tol is not None or config.compute_validation_loss is not None
    bar = tqdm(total=config.max_epochs, unit="epoch") if config.verbose else None
    with contextlib.nullcontext() if bar is None else bar:
        for _ in range(config.max_epochs):
            multiplier = config.compute_rate_multiplier(history)
            loss = solver.run_epoch(splitmix(history.seed, history.epoch_count), multiplier)
            history.record_loss(loss)
            if divergence:
                divergence.check_epoch(loss, multiplier)
            if bar is not None:
                bar.set_postfix_str(f"loss={loss:.6g}", refresh=False)
                bar.update()
            if can_stop or config.schedule == "adaptive":
                status = convergence.check_convergence(loss)
            if config.callback is not None and config.callback():
                status = status or SolverStatus.CANCELLED
            if status:
                break
    if divergence:
        divergence.check_final_parameters()
    if convergence.best_parameters is not None and not convergence.is_last_epoch_best:
        solver.set_parameters(convergence.best_parameters)
    return status or SolverStatus.MAX_ITERATIONS
