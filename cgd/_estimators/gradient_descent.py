"""Gradient descent on a linear model, as scikit-learn estimators."""

from dataclasses import dataclass
from typing import Self

from sklearn.utils import Tags

from cgd._data.dataset import Dataset
from cgd._data.frames import is_dask
from cgd._estimators.base import synchronized
from cgd._estimators.classification import LinearClassifier, resolve_stream_classes
from cgd._estimators.iterative import Auto, IterativeEstimator
from cgd._estimators.linear import LinearRegressor
from cgd._estimators.parameters import RegressionLossMixin, validate_penalty
from cgd._losses import SQUARED_ERROR
from cgd._models.linear import GradientDescentModel
from cgd._models.task import Task
from cgd._reductions.executor import Encode, LocalExecutor
from cgd._training import gradient_descent as training
from cgd._training.sgd import LinearContext, LinearOptions
from cgd._types import Data
from cgd._validation import is_auto, validate_boolean


@dataclass(kw_only=True, eq=False, repr=False)
class BaseGD(IterativeEstimator[GradientDescentModel]):
    average: bool | Auto = "auto"
    fit_intercept: bool = True
    l2: float | Auto = 0.0
    standardize: bool | Auto = "auto"
    early_stopping: bool = False

    def _validate_linear_options(self, task: Task) -> LinearOptions:
        validate_boolean("early_stopping", self.early_stopping)
        l2 = 0.0 if is_auto(self.l2) and not is_auto(self.learning_rate) else self.l2
        return LinearOptions(
            task,
            validate_boolean("fit_intercept", self.fit_intercept),
            validate_penalty(l2, self.standardize),
            None if is_auto(self.average) else validate_boolean("average", self.average),
        )

    def _get_previous_model(self, is_partial_fit: bool) -> GradientDescentModel | None:
        model = super()._get_previous_model(is_partial_fit)
        return model and model.apply_modifications()

    def _create_linear_context(
        self, dataset: Dataset, task: Task, is_partial_fit: bool
    ) -> LinearContext:
        if task.loss is not SQUARED_ERROR and task.classes is None and dataset.output_count > 1:
            raise ValueError(
                f"Only squared error fits several outputs, and y has {dataset.output_count}."
            )
        context = self._create_context(dataset, is_partial_fit)
        if context.previous_model and context.previous_model.task.loss.name != task.loss.name:
            raise ValueError("loss cannot change under partial_fit or warm_start=True. Call fit.")
        return context

    def _fit_task(
        self, task: Task, X: Data, y: Data, sample_weight: Data, encode: Encode | None = None
    ) -> Self:
        linear = self._validate_linear_options(task)
        previous = self._model if self.warm_start else None
        executor = self._create_executor(X, y, sample_weight, previous, None, encode)
        context = self._create_linear_context(executor.dataset, task, is_partial_fit=False)
        is_exact = self.batch_size in ("auto", "full") and training.uses_defaults(context, linear)
        if is_dask(X) and (not is_exact or self.early_stopping):
            raise ValueError(
                "On a Dask collection, fit takes only automatic full-batch steps, without early "
                "stopping, since other steps are sequential. Pass each partition to partial_fit."
            )
        validation = None
        if self.early_stopping:
            validation = context.split_validation_rows(context.options.validation_fraction)
            executor = LocalExecutor(context.backend, context.dataset)
        if not is_exact:
            self._run_training(training.fit_by_sgd, context, linear, validation)
        elif linear.is_plain_least_squares and training.can_summarize(context, executor):
            self._run_training(training.fit_by_summary, context, linear, executor, self.backend)
        elif linear.is_plain_least_squares:
            self._run_training(
                training.fit_by_conjugate_gradients, context, linear, executor, validation
            )
        else:
            self._run_training(training.fit_by_newton, context, linear, executor, validation)
        return self

    def _fit_chunk(self, task: Task, X: Data, y: Data, sample_weight: Data) -> Self:
        dataset = self._read_dataset(X, y, sample_weight, self._model, is_partial=True)
        context = self._create_linear_context(dataset, task, is_partial_fit=True)
        self._run_training(
            training.fit_chunk, context, self._validate_linear_options(task), self.backend
        )
        return self


@dataclass(kw_only=True, eq=False, repr=False)
class GDRegressor(RegressionLossMixin, LinearRegressor[GradientDescentModel], BaseGD):
    """Gradient descent to the minimum of the mean loss + (l2 / 2) ‖coef‖², with no tuning.

    With everything automatic, `fit` takes full-batch steps by conjugate gradients or Newton.
    A given batch size, and `partial_fit` on wide data, take stochastic steps on scaled columns that
    never diverge. A numeric `learning_rate` gives the textbook rule on the columns as given.

    Parameters
    ----------
    loss : {"squared_error", "huber", "quantile", "poisson", "gamma", "tweedie"}
        With `epsilon`, `quantile` and `power`, as for the exact estimators. At a numeric rate,
        Huber's loss is r² / 2 up to |r| = epsilon, and has no scale.
    average : "auto" or bool
        Report the average of the weights after each step. Automatic steps do, favoring late ones.
    fit_intercept : bool
    l2 : float
    standardize : "auto" or bool
        As for `LogisticRegression`.
    batch_size : "auto", "full" or int
    learning_rate : "auto" or float
    schedule : {"auto", "constant", "invscaling", "cosine", "adaptive"} or function
        A factor on the rate for each epoch, counted from 0.
    momentum : "auto" or float in [0, 1)
    max_iter : int
        Epochs.
    tol : float or None
        Stop once the objective is within this fraction of its minimum. None runs every epoch.
    n_iter_no_change : "auto" or int
        Epochs without progress after which the adaptive rate is cut, or the run stops. "auto" is
        5, or more if momentum needs them.
    sampling : {"shuffle", "draw", "in_order"}
    early_stopping : bool
        Hold out `validation_fraction` of the rows, and keep the weights that do best on them.
    validation_fraction : float
    warm_start : bool
        Let `fit` resume from the last call.
    random_state : int, Generator or RandomState, optional
    callback : function, optional
        Called with the estimator after each epoch. A true result stops the run.
    verbose : bool
        Show a progress bar.
    categorical_features, handle_missing, handle_unknown
        As for `LinearRegression`.
    n_jobs : int, optional
        Threads. None uses the cores that the process may use. The result does not depend on it.
    backend : {"auto", "cython", "numpy"}

    Attributes
    ----------
    coef_ : (d,) or (k, d)
        In raw units.
    intercept_ : float or (k,)
    loss_curve_, validation_loss_curve_ : list of float
        The mean loss in each epoch, without the penalty.
    n_iter_ : int
        Epochs so far, including those of earlier calls that were resumed.
    converged_ : bool
        Whether the objective was found to be within `tol` of its minimum.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.loss == "squared_error"
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    @property
    def scale_(self) -> float:
        if (scale := self._get_model().task.scale) is None or self.loss != "huber":
            raise AttributeError("scale_ exists only for loss='huber' at the automatic rate.")
        return scale

    @synchronized
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit an (n, d) table or Dask collection to targets of shape (n,) or (n, k)."""
        return self._fit_task(Task(self._validate_loss()), X, y, sample_weight)

    @synchronized
    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Train on more rows. At the automatic rate, chunks may come in any order."""
        return self._fit_chunk(Task(self._validate_loss()), X, y, sample_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class GDClassifier(LinearClassifier[GradientDescentModel], BaseGD):
    """Gradient descent on the log loss, for stochastic steps and for streams.

    It has `l2`, `standardize` and `class_weight` of `LogisticRegression`, and the training
    parameters of `GDRegressor`. ``l2="auto"`` is 0 at a numeric `learning_rate`.
    """

    l2: float | Auto = "auto"

    @synchronized
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit an (n, d) table or Dask collection to labels."""
        classes = self._model.task.classes if self._model and self.warm_start else None
        y, encoder, task = self._prepare_labels(X, y, sample_weight, classes, False)
        return self._fit_task(task, X, y, sample_weight, encoder.encode)

    @synchronized
    def partial_fit(
        self, X: Data, y: Data, sample_weight: Data = None, *, classes: Data = None
    ) -> Self:
        """Run one epoch on more rows. The first call must list all the `classes` that may come."""
        previous_classes = self._model.task.classes if self._model else None
        classes = resolve_stream_classes(classes, previous_classes, is_partial_fit=True)
        y, encoder, task = self._prepare_labels(X, y, sample_weight, classes, True)
        return self._fit_chunk(task, X, *encoder.encode(y, sample_weight))
