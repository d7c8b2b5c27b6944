"""The estimators that minimize a loss exactly by Newton's method."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags

from cgd._data.frames import is_dask
from cgd._data.groups import split_groups
from cgd._estimators.base import synchronized
from cgd._estimators.classification import LinearClassifier
from cgd._estimators.iterative import Auto
from cgd._estimators.linear import InferenceEstimator, LinearRegressor
from cgd._estimators.parameters import validate_loss, validate_penalty
from cgd._exceptions import emit_warning
from cgd._losses import Loss
from cgd._models.glm import GLMModel
from cgd._models.robust import COVARIANCES
from cgd._models.task import Task
from cgd._reductions.executor import Encode, Executor
from cgd._report import Report
from cgd._solvers.iteration import IterationConfig
from cgd._tabulation import compute_glm_errors, create_glm_report
from cgd._training.glm import fit_glm
from cgd._training.problem import Problem
from cgd._types import Array, Data
from cgd._validation import validate_boolean, validate_choice, validate_float, validate_integer


@dataclass(kw_only=True, eq=False, repr=False)
class ExactEstimator(InferenceEstimator[GLMModel]):
    fit_intercept: bool = True
    l2: float | Auto = 0.0
    l1: float = 0.0
    positive: bool = False
    standardize: bool | Auto = "auto"
    covariance: Literal["classical", "HC0", "HC1", "HC2", "HC3", "cluster"] = "classical"
    tol: float = 1e-8
    max_iter: int = 1000
    warm_start: bool = False
    verbose: bool = False

    def _prepare_targets(
        self, X: Data, y: Data, sample_weight: Data
    ) -> tuple[Data, Encode | None, Task]:
        raise NotImplementedError

    def _read_problem(
        self, X: Data, y: Data, sample_weight: Data, columns: dict[str, Data]
    ) -> tuple[Executor, Problem, IterationConfig]:
        y, encode, task = self._prepare_targets(X, y, sample_weight)
        problem = Problem(
            task,
            validate_boolean("fit_intercept", self.fit_intercept),
            validate_penalty(self.l2, self.standardize, self.l1, self.positive),
        )
        config = IterationConfig(
            validate_integer("max_iter", self.max_iter),
            tol=validate_float("tol", self.tol),
            max_epochs_without_improvement=1,
            verbose=bool(self.verbose),
        )
        executor = self._create_executor(X, y, sample_weight, None, columns, encode)
        dataset = executor.dataset
        if task.classes is None and dataset.schema.target_shape:
            if dataset.output_count > 1:
                raise ValueError(
                    f"{type(self).__name__} fits one output, but y has {dataset.output_count}."
                )
            message = "A column-vector y was passed when a 1d array was expected. It is flattened."
            emit_warning(message, DataConversionWarning)
        return executor, problem, config

    @synchronized
    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        offset: Data = None,
        groups: Data = None,
    ) -> Self:
        """Fit a table or a Dask collection. `offset` is added to the linear predictor."""
        covariance = validate_choice("covariance", self.covariance, COVARIANCES)
        columns = split_groups(groups, covariance) | ({} if offset is None else {"offset": offset})
        executor, problem, config = self._read_problem(X, y, sample_weight, columns)
        dataset, previous, start = executor.dataset, self._model, None
        if validate_boolean("warm_start", self.warm_start) and previous:
            start = previous.get_current_coefficients()
            start = (
                start if start.shape == (dataset.output_count, dataset.column_count + 1) else None
            )
        self._commit_model(fit_glm(executor, problem, config, start, covariance, self.backend))
        return self

    @property
    def n_iter_(self) -> int:
        return self._get_model().iteration_count

    @property
    def converged_(self) -> bool:
        return self._get_model().has_converged

    def _compute_standard_errors(self, model: GLMModel) -> Array:
        return compute_glm_errors(model)

    def summary(self, level: float = 0.95) -> Report:
        """Return the coefficients with standard errors, z, p and intervals. It needs ``l2=0``."""
        return create_glm_report(self._get_model(), level)


@dataclass(kw_only=True, eq=False, repr=False)
class LogisticRegression(LinearClassifier[GLMModel], ExactEstimator):
    """The exact minimum of the mean log loss plus a penalty, for two classes or more.

    Parameters
    ----------
    l2 : "auto" or float
        "auto" is 1 / n on standardized columns, for n rows of positive weight, or 0 under `l1`.
        Inference needs 0.
    l1, positive
        As for `LinearRegression`.
    class_weight : None, "balanced" or dict
        It multiplies `sample_weight`. "balanced" gives each class the same total.
    fit_intercept : bool
    standardize : "auto" or bool
        True penalizes each coefficient times its column's standard deviation. "auto" is False for
        a numeric `l2`. Coefficients are always in raw units.
    tol : float
        The fraction of its minimum by which the objective may exceed it.
    max_iter : int
    warm_start : bool
    verbose : bool
    covariance, categorical_features, handle_missing, handle_unknown, n_jobs, backend
        As for `LinearRegression`.

    Attributes
    ----------
    coef_ : (1, d) or (classes, d)
        With more than two classes, each column sums to 0.
    intercept_ : (1,) or (classes,)
    coef_stderr_, intercept_stderr_
        They need ``l2=0``.
    classes_, n_iter_, converged_
    """

    l2: float | Auto = "auto"

    def _prepare_targets(
        self, X: Data, y: Data, sample_weight: Data
    ) -> tuple[Data, Encode | None, Task]:
        y, encoder, task = self._prepare_labels(X, y, sample_weight, None, False)
        return y, encoder.encode, task

    def score(self, X: Data, y: Data, sample_weight: Data = None, *, offset: Data = None) -> float:
        """Return the weighted fraction of labels that are predicted correctly."""
        return self._create_scorer(X).compute_accuracy(X, y, sample_weight, offset)


class ExactRegressor(LinearRegressor[GLMModel], ExactEstimator):
    def _validate_loss(self) -> Loss:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags

    def _prepare_targets(
        self, X: Data, y: Data, sample_weight: Data
    ) -> tuple[Data, Encode | None, Task]:
        return y, None, Task(self._validate_loss())

    def predict(self, X: Data, *, offset: Data = None) -> Data:
        """Return the predictions, in the units of y; for a Dask collection, a lazy Dask array."""
        if type(X) is not np.ndarray and is_dask(X):
            return self._predict_lazily("predict", X, offset)
        model = self._get_model()
        return model.task.loss.apply_inverse_link(self._predict_raw(model, X, offset))[:, 0]

    def score(self, X: Data, y: Data, sample_weight: Data = None, *, offset: Data = None) -> float:
        """Return the R² of the predictions."""
        return self._create_scorer(X).compute_r2(X, y, sample_weight, offset)


class LogLinkRegressor(ExactRegressor):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def score(self, X: Data, y: Data, sample_weight: Data = None, *, offset: Data = None) -> float:
        """Return D², the explained fraction of the deviance of a constant plus the offset."""
        loss = self._get_model().task.loss
        return self._create_scorer(X).compute_d2(loss, X, y, sample_weight, offset)


@dataclass(kw_only=True, eq=False, repr=False)
class PoissonRegressor(LogLinkRegressor):
    """Counts or rates, with mean exp(x · coef + intercept + offset).

    Pass the logarithm of each row's exposure as `offset`. The parameters are those of
    `LogisticRegression`, without `class_weight` and with ``l2=0``.
    """

    def _validate_loss(self) -> Loss:
        return validate_loss("poisson")


@dataclass(kw_only=True, eq=False, repr=False)
class GammaRegressor(LogLinkRegressor):
    """Positive amounts whose spread grows with their mean. See `PoissonRegressor`."""

    def _validate_loss(self) -> Loss:
        return validate_loss("gamma")


@dataclass(kw_only=True, eq=False, repr=False)
class TweedieRegressor(LogLinkRegressor):
    """Amounts whose variance is proportional to mean^power. See `PoissonRegressor`.

    `power` is 1 or more. Below 2, y may be 0.
    """

    power: float = 1.5

    def _validate_loss(self) -> Loss:
        return validate_loss("tweedie", power=self.power)


@dataclass(kw_only=True, eq=False, repr=False)
class HuberRegressor(ExactRegressor):
    """Regression that resists outliers in y: the minimum of the mean of σ + σ H(r / σ).

    H is quadratic up to `epsilon`, which is 1 or more, and linear beyond it. `scale_` is σ. The
    other parameters are those of `PoissonRegressor`.
    """

    epsilon: float = 1.35

    def _validate_loss(self) -> Loss:
        return validate_loss("huber", epsilon=self.epsilon)

    @property
    def scale_(self) -> float | None:
        return self._get_model().task.scale


@dataclass(kw_only=True, eq=False, repr=False)
class QuantileRegressor(ExactRegressor):
    """A conditional `quantile` of y: the minimum of the mean pinball loss.

    The other parameters are those of `PoissonRegressor`.
    """

    quantile: float = 0.5

    def _validate_loss(self) -> Loss:
        return validate_loss("quantile", quantile=self.quantile)
