"""What every iterative fit shares: its options, its validation split and its commits."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._data.schema import FeatureSchema
from cgd._reductions.derivatives import check_finite_rows
from cgd._reductions.moments import Moments
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationConfig, Solver, SolverStatus, run_solver
from cgd._solvers.reservoir import EMPTY_RESERVOIR, MIN_TEST_ROWS, Reservoir, have_different_means
from cgd._types import Array, Sampling

DEFAULT_STALL_EPOCHS = 5


class TrainingOptions(NamedTuple):
    """An estimator's validated parameters, with None for "auto"."""

    batch_size: int | None
    learning_rate: float | None
    schedule: str | Callable[[int], float]
    momentum: float | None
    max_iter: int
    tol: float | None
    n_iter_no_change: int | None
    sampling: Sampling
    early_stopping: bool | None
    validation_fraction: float
    verbose: bool


class IterativeModel(Protocol):
    @property
    def schema(self) -> FeatureSchema: ...
    @property
    def history(self) -> TrainingHistory: ...
    @property
    def moments(self) -> Moments | None: ...
    @property
    def reservoir(self) -> Reservoir: ...
    def predict(self, backend: Backend, dataset: Dataset) -> Array: ...


@dataclass(slots=True)
class FitContext[M: IterativeModel]:
    """One call of `fit` or `partial_fit`."""

    backend: Backend
    dataset: Dataset
    schema: FeatureSchema  # of the new model
    options: TrainingOptions
    history: TrainingHistory
    previous_model: M | None  # that training resumes from
    is_partial_fit: bool
    commit_model: Callable[[M], None]
    callback: Callable[[], object] | None

    @property
    def uses_rate_decay(self) -> bool:
        """Whether an automatic rate falls with the step count."""
        return self.is_partial_fit and self.options.schedule in ("auto", "adaptive")

    def create_iteration_config(self, min_stall_epochs: float = 0) -> IterationConfig:
        options, schedule = self.options, self.options.schedule
        if schedule == "auto" and options.learning_rate is None:
            schedule = "adaptive"
        if self.is_partial_fit:  # the losses of different chunks are not comparable
            schedule = "constant" if schedule == "adaptive" else schedule
            return IterationConfig(1, schedule, options.max_iter, verbose=options.verbose)
        stall_epochs = options.n_iter_no_change or max(DEFAULT_STALL_EPOCHS, int(min_stall_epochs))
        limits = options.max_iter, schedule, options.max_iter, options.tol, stall_epochs
        return IterationConfig(*limits, verbose=options.verbose)

    def record_rows(self) -> None:
        history, dataset = self.history, self.dataset
        if not self.is_partial_fit and self.options.learning_rate is None:
            history.row_count, history.mean_weight = 0, 0.0  # the automatic rate is for these rows
        history.add_rows(dataset.row_count, dataset.total_weight, dataset.sample_weight)

    def split_validation_rows(self, fraction: float, strata: Array | None = None) -> Dataset:
        """Return the validation rows. They stay in `dataset` at zero weight, which saves a copy.

        `strata` has a label for each row; rows with a negative label are never selected.
        """
        dataset = self.dataset
        check_finite_rows(self.backend, dataset)
        weights = dataset.get_weights().copy()
        rows = np.random.default_rng(self.history.seed).permutation(np.flatnonzero(weights))
        if len(rows) < 2:
            raise ValueError(
                "early_stopping needs at least 2 rows of positive weight, not 1 sample."
            )
        if strata is not None:
            rows = rows[strata[rows] >= 0]
            rows = rows[np.argsort(strata[rows], kind="stable")]
        count = min(math.ceil(fraction * len(rows)), len(rows) - 1)
        rows = np.sort(rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)])
        weights[rows] = 0
        self.dataset = dataset.with_weights(weights)
        return dataset.take_rows(rows)

    def extend_reservoir(self) -> Reservoir:
        """Return the previous model's reservoir with the rows of `dataset`."""
        backend, chunk, model = self.backend, self.dataset, self.previous_model
        check_finite_rows(backend, chunk)
        if model is None:
            return EMPTY_RESERVOIR.add_chunk(chunk, None)
        reservoir, predict = model.reservoir, functools.partial(model.predict, backend)
        lacks_rows = reservoir.row_count < MIN_TEST_ROWS and not reservoir.is_ordered
        if lacks_rows and model.moments and have_different_means(model.moments, backend, chunk):
            reservoir = reservoir._replace(is_ordered=True)
        reservoir = reservoir.add_chunk(chunk, predict)
        if not reservoir.is_ordered:
            return reservoir
        row_count = model.history.row_count + chunk.row_count
        return reservoir.add_synthetic_history(model.moments, row_count, predict)

    def run_training(
        self,
        solver: Solver,
        config: IterationConfig,
        create_model: Callable[[], M],
        run: Callable[[IterationConfig, TrainingHistory], SolverStatus] | None = None,
    ) -> SolverStatus:
        """Commit a model before each callback, at the end, and on KeyboardInterrupt."""

        def commit_and_call_back() -> object:
            with np.errstate(all="ignore"):
                self.commit_model(create_model())
            return self.callback and self.callback()

        config.callback = self.callback and commit_and_call_back
        try:
            status = run(config, self.history) if run else run_solver(solver, config, self.history)
        except KeyboardInterrupt:
            with np.errstate(all="ignore"):
                if np.isfinite(solver.get_parameters()).all():
                    self.commit_model(create_model())
            raise
        self.history.has_converged = bool(solver.is_successful(status))
        self.commit_model(create_model())
        return status
