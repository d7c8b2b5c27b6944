"""The parameters and attributes that GDRegressor and the networks share."""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from sklearn.exceptions import ConvergenceWarning

from cgd import _validation as validation
from cgd._backends import get_backend
from cgd._data.dataset import Dataset
from cgd._estimators.base import Estimator
from cgd._exceptions import emit_warning
from cgd._models.linear import GradientDescentModel
from cgd._models.mlp import MLPModel
from cgd._models.reindexing import reindex_model
from cgd._solvers.history import TrainingHistory
from cgd._training.context import FitContext, TrainingOptions
from cgd._types import Sampling, Seed
from cgd._validation import is_auto, validate_boolean, validate_float, validate_integer

Auto = Literal["auto"]
ScheduleName = Literal["auto", "constant", "invscaling", "cosine", "adaptive"]

_get_option_values = operator.attrgetter(*TrainingOptions._fields)
_last_options: tuple[tuple[object, ...], TrainingOptions | None] = (), None


@dataclass(kw_only=True, eq=False, repr=False)
class IterativeEstimator[M: (GradientDescentModel, MLPModel)](Estimator[M]):
    batch_size: int | Literal["auto", "full"] = "auto"
    learning_rate: float | Auto = "auto"
    schedule: ScheduleName | Callable[[int], float] = "auto"
    momentum: float | Auto = "auto"
    max_iter: int = 1000
    tol: float | None = 1e-3
    n_iter_no_change: int | Auto = "auto"
    sampling: Sampling = "shuffle"
    early_stopping: bool | Auto = "auto"
    validation_fraction: float = 0.1
    warm_start: bool = False
    random_state: Seed = None
    callback: Callable[[Any], object] | None = None
    verbose: bool = False

    @property
    def loss_curve_(self) -> list[float]:
        return self._get_model().history.get_loss_curves()[0]

    @property
    def validation_loss_curve_(self) -> list[float]:
        return self._get_model().history.get_loss_curves()[1]

    @property
    def n_iter_(self) -> int:
        return self._get_model().history.epoch_count

    @property
    def converged_(self) -> bool:
        return self._get_model().history.has_converged

    def _get_options(self) -> TrainingOptions:
        """A stream of small chunks passes the same values to each call, so cache the last ones."""
        global _last_options
        values, (last_values, options) = _get_option_values(self), _last_options
        if options is None or not all(map(operator.is_, values, last_values, strict=True)):
            options = self._validate_options()
            if not callable(options.schedule):  # which may refer to large objects
                _last_options = values, options
        return options

    def _validate_options(self) -> TrainingOptions:
        size, rate, momentum, tol = self.batch_size, self.learning_rate, self.momentum, self.tol
        stall_epochs = self.n_iter_no_change
        stopping = self.early_stopping
        fraction = self.validation_fraction
        if isinstance(size, str):
            is_full = validation.validate_choice("batch_size", size, ("auto", "full")) == "full"
            batch_size = sys.maxsize if is_full else None
        else:
            batch_size = min(validate_integer("batch_size", size), sys.maxsize)
        if not callable(self.schedule):
            validation.validate_choice("schedule", self.schedule, validation.SCHEDULES)
        return TrainingOptions(
            batch_size,
            None if is_auto(rate) else validation.validate_learning_rate(rate),
            self.schedule,
            None if is_auto(momentum) else validate_float("momentum", momentum, below=1),
            validate_integer("max_iter", self.max_iter),
            None if tol is None else validate_float("tol", tol),
            None if is_auto(stall_epochs) else validate_integer("n_iter_no_change", stall_epochs),
            validation.validate_choice("sampling", self.sampling, validation.SAMPLINGS),
            None if is_auto(stopping) else validate_boolean("early_stopping", stopping),
            validate_float("validation_fraction", fraction, is_positive=True, below=1),
            bool(self.verbose),
        )

    def _get_previous_model(self, is_partial_fit: bool) -> M | None:
        is_warm_start = validate_boolean("warm_start", self.warm_start)
        return self._model if is_warm_start or is_partial_fit else None

    def _create_context(self, dataset: Dataset, is_partial_fit: bool) -> FitContext[M]:
        options = self._get_options()
        backend = get_backend(self.backend, self.n_jobs)
        if dataset.X.row_count > validation.MAX_SHUFFLED_ROWS:
            validation.validate_sampling(options.sampling, dataset.row_count)
        previous = self._get_previous_model(is_partial_fit)
        callback = validation.validate_callback(self.callback)
        if previous is None:
            history = TrainingHistory(validation.derive_seed(self.random_state))
        else:
            history = previous.history.resume(resets_schedule=not is_partial_fit)
        schema = self._extend_schema(previous, dataset)
        if previous is not None and schema.encoding:
            previous = reindex_model(previous, schema)
        return FitContext(
            backend,
            dataset,
            schema,
            options,
            history,
            previous,
            is_partial_fit,
            self._commit_model,
            None if callback is None else lambda: callback(self),
        )

    def _run_training[*Ts](
        self,
        train: Callable[[FitContext[M], *Ts], str | None],
        context: FitContext[M],
        *arguments: *Ts,
    ) -> None:
        """`train` returns advice if it did not converge. An error restores the previous model."""
        if context.is_partial_fit and context.dataset.total_weight == 0:
            return context.dataset.check_finite()
        model = self._model
        try:
            advice = train(context, *arguments)
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt):
                self._model = model  # a callback may have caused a commit
            raise
        if advice and self.tol is not None:
            message = f"{type(self).__name__} did not converge in {self.n_iter_} epochs: {advice}"
            emit_warning(message, ConvergenceWarning)
