"""The closed form as scikit-learn estimators."""

import inspect
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

from cgd._backends import get_backend
from cgd._data.basis import Monomials, create_monomials, validate_monomials
from cgd._data.coefficients import order_for_users, unpack_coefficients
from cgd._data.frames import check_row_order
from cgd._data.groups import split_groups
from cgd._data.reading import validate_sample_weight
from cgd._estimators.base import synchronized
from cgd._estimators.linear import InferenceEstimator, LinearRegressor
from cgd._estimators.parameters import validate_penalty
from cgd._exceptions import NotAvailableError
from cgd._models.linear import LeastSquaresModel
from cgd._models.robust import COVARIANCES
from cgd._models.task import LEAST_SQUARES
from cgd._penalties import PenaltyOptions
from cgd._reductions.executor import Executor
from cgd._reductions.forgetting import decay_partitions, decay_rows
from cgd._reductions.qr.reduction import QRReduction
from cgd._report import Report
from cgd._solvers.iteration import IterationConfig
from cgd._tabulation import create_report
from cgd._training.least_squares import extend_least_squares, fit_model
from cgd._training.penalized_least_squares import EXACT_CONFIG, fit_penalized_model
from cgd._training.problem import Problem
from cgd._types import Array, Data
from cgd._validation import validate_boolean, validate_choice, validate_float

LAZY_ATTRIBUTES = "coef_", "intercept_", "rank_", "coef_stderr_", "intercept_stderr_"


@dataclass(kw_only=True, eq=False, repr=False)
class LinearRegression(LinearRegressor[LeastSquaresModel], InferenceEstimator[LeastSquaresModel]):
    """Least squares in closed form: the minimum of C + (l2 / 2) ‖coef‖² + l1 ‖coef‖₁.

    Parameters
    ----------
    fit_intercept : bool
    l2 : float
        scikit-learn's ``Ridge(alpha)`` is ``l2 = alpha / Σ sample_weight``.
    l1 : float
        scikit-learn's ``Lasso(alpha)`` is ``l1 = alpha``.
    positive : bool
        Keep each coefficient at 0 or above.
    standardize : "auto" or bool
        True penalizes each coefficient times its column's standard deviation. "auto" is False,
        except in a path or a search. Coefficients are always in raw units.
    half_life : float, optional
        A row's weight halves with every `half_life` later rows, in `fit` and across `partial_fit`.
    covariance : {"classical", "HC0", "HC1", "HC2", "HC3", "cluster"}
        The method of the standard errors.
    categorical_features : sequence of names or indices, optional
        Further columns to fit by level. Text, category, enum and dictionary columns always are.
    handle_missing : {"error", "impute"}
        "impute" fills a numeric column with its training mean, and adds an indicator.
    handle_unknown : {"warn", "ignore", "error"}
        A level without training rows gets the weighted mean of the levels' effects.
    n_jobs : int, optional
        Threads. None uses the cores that the process may use. The result does not depend on it.
    backend : {"auto", "cython", "numpy"}

    Attributes
    ----------
    coef_ : (d,) or (k, d)
        Dependent columns get the solution of minimum norm in scaled columns.
    intercept_ : float or (k,)
    rank_ : int
        Of the scaled columns, centered if there is an intercept.
    coef_stderr_, intercept_stderr_
        Standard errors, computed on demand; NaN where undefined. They need no penalty.
    """

    fit_intercept: bool = True
    l2: float = 0.0
    l1: float = 0.0
    positive: bool = False
    standardize: bool | Literal["auto"] = "auto"
    half_life: float | None = None
    covariance: Literal["classical", "HC0", "HC1", "HC2", "HC3", "cluster"] = "classical"

    _keeps_column = True
    _lists_inference = True

    def _create_monomials(self, column_count: int) -> Monomials:
        return create_monomials(column_count)

    def _create_reduction(self, column_count: int, is_single_pass: bool) -> QRReduction:
        fit_intercept = validate_boolean("fit_intercept", self.fit_intercept)
        monomials, l2 = self._create_monomials(column_count), validate_float("l2", self.l2)
        return QRReduction(monomials, fit_intercept, l2, is_single_pass)

    def _validate_penalty(self) -> PenaltyOptions:
        l2 = validate_float("l2", self.l2)
        return validate_penalty(l2, self.standardize, self.l1, self.positive)

    def _get_general_penalty(self) -> PenaltyOptions | None:
        """Return None if the penalty is at most `l2` on raw coefficients."""
        if (self.l1, self.positive, self.standardize) == (0, False, "auto"):
            return None
        return None if (penalty := self._validate_penalty()).is_plain else penalty

    def _validate_half_life(self) -> float | None:
        value = self.half_life
        return None if value is None else validate_float("half_life", value, is_positive=True)

    def _read_rows(
        self, X: Data, y: Data, sample_weight: Data, columns: dict[str, Data]
    ) -> Executor:
        half_life = self._validate_half_life()
        executor = self._create_executor(X, y, sample_weight, None, columns)
        return decay_partitions(executor, half_life) if half_life else executor

    def _commit_fit(self, model: LeastSquaresModel) -> None:
        is_weighted_by_age = self.half_life is not None
        self._commit_model(
            model.with_attributes(has_forgetting=True) if is_weighted_by_age else model
        )

    def _read_problem(
        self, X: Data, y: Data, sample_weight: Data, columns: dict[str, Data]
    ) -> tuple[Executor, Problem, IterationConfig]:
        if "offset" in columns:
            raise ValueError(f"{type(self).__name__} takes no offset. Subtract it from y.")
        executor = self._read_rows(X, y, sample_weight, columns)
        terms, fit_intercept, *_ = self._create_reduction(executor.dataset.numeric_count, False)
        problem = Problem(LEAST_SQUARES, fit_intercept, self._validate_penalty(), terms)
        return executor, problem, EXACT_CONFIG

    @synchronized
    def fit(self, X: Data, y: Data, sample_weight: Data = None, *, groups: Data = None) -> Self:
        """Fit an (n, d) table or Dask collection to targets of shape (n,) or (n, k).

        `groups` has one or two columns of labels, for ``covariance="cluster"``.
        """
        covariance = validate_choice("covariance", self.covariance, COVARIANCES)
        columns = split_groups(groups, covariance)
        if self._get_general_penalty():
            executor, problem, _ = self._read_problem(X, y, sample_weight, columns)
            self._commit_fit(fit_penalized_model(executor, problem, self.backend))
            return self
        executor = self._read_rows(X, y, sample_weight, columns)
        reduction = self._create_reduction(executor.dataset.numeric_count, is_single_pass=False)
        self._commit_fit(fit_model(executor, reduction, covariance, self.backend))
        return self

    @synchronized
    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Add rows. Any chunking gives the answer of `fit` on all of them."""
        previous, backend = self._model, get_backend(self.backend, self.n_jobs)
        chunk = self._read_dataset(X, y, sample_weight, previous, is_partial=True)
        schema = self._extend_schema(previous, chunk)
        if half_life := self._validate_half_life():
            previous = previous and previous.decay(backend, chunk.row_count / half_life)
            chunk = decay_rows(chunk, half_life)
        if chunk.total_weight == 0:
            chunk.check_finite()
            self._model = previous
            return self
        reduction = self._create_reduction(chunk.numeric_count, is_single_pass=True)
        covariance = validate_choice("covariance", self.covariance, COVARIANCES)
        options = reduction, covariance, self._get_general_penalty()
        self._commit_fit(
            extend_least_squares(previous, schema, backend, self.backend, chunk, *options)
        )
        return self

    def _get_model(self) -> LeastSquaresModel:
        model = super()._get_model()
        return model if model.backend_name == self.backend else self._update_backend()

    @synchronized
    def _update_backend(self) -> LeastSquaresModel:
        self._commit_model(model := super()._get_model().with_backend(self.backend))
        return model

    def __dir__(self) -> list[str]:
        """Unlike scikit-learn's, this does not evaluate the attributes that are computed lazily."""
        model, is_available = self._model, dict.fromkeys(LAZY_ATTRIBUTES, False)
        if model is not None:
            has_rank = self._lists_inference and model.summary is not None
            has_errors = (
                has_rank and not model.is_penalized and model.get_modified_coefficients() is None
            )
            is_classical = model.covariance == "classical" and not model.has_forgetting
            has_errors &= is_classical or model.robust is not None
            flags = True, True, has_rank, has_errors, has_errors
            is_available = dict(zip(LAZY_ATTRIBUTES, flags, strict=True))
        names = object.__dir__(self)
        return [n for n in names if (is_available[n] if n in is_available else hasattr(self, n))]

    def _get_fitted_attr_html(self, *args: Any, **kwargs: Any) -> Any:
        """scikit-learn evaluates all of dir(self), so pass a view that does not list inference."""
        view = object.__new__(type(self))
        view.__dict__.update(vars(self), _lists_inference=False)
        return super(LinearRegression, view)._get_fitted_attr_html(*args, **kwargs)

    @property
    def rank_(self) -> int:
        return self._get_model().compute_rank()

    def _compute_standard_errors(self, model: LeastSquaresModel) -> Array:
        return model.get_inference().compute_standard_errors()

    def summary(self, level: float = 0.95) -> Report:
        """Return the coefficients with standard errors, t and p values and confidence intervals.

        The result prints as a table, and holds its columns as arrays.
        """
        return create_report(self._get_model(), level)

    def predict_interval(
        self,
        X: Data,
        level: float = 0.95,
        *,
        kind: Literal["prediction", "mean"] = "prediction",
        sample_weight: Data = None,
    ) -> tuple[Array, Array]:
        """Return (lower, upper) for a new observation at each row, or for the mean there.

        A new row has the mean weight of the fitted rows, unless `sample_weight` is given.
        """
        is_mean = validate_choice("kind", kind, ("prediction", "mean")) == "mean"
        model, weights = self._get_model(), None
        inference, (backend, dataset) = model.get_inference(), self._prepare_prediction(model, X)
        if sample_weight is not None:
            check_row_order(X=X, sample_weight=sample_weight)
            weights = validate_sample_weight(sample_weight, dataset.row_count)[0]
        center = model.predict(backend, dataset)
        half_width = inference.compute_half_widths(backend, dataset, level, weights, is_mean)
        lower, upper = center - half_width, center + half_width
        return self._reshape_outputs(model, lower), self._reshape_outputs(model, upper)


@dataclass(eq=False, repr=False)
class PolynomialRegression(LinearRegression):
    """`LinearRegression` on all products of the columns up to a degree, accurate on raw axes.

    Parameters
    ----------
    degree : int
    interaction_only : bool
        Leave out the terms in which a column appears more than once.
    fit_intercept, l2, l1, positive, standardize, half_life, covariance, categorical_features, \
handle_missing, handle_unknown, n_jobs, backend
        As for `LinearRegression`.

    Attributes
    ----------
    coef_ : (terms,) or (k, terms)
        For powers of the raw inputs, in the order of `get_feature_names_out`. These are what `l2`
        penalizes. `predict` works from centered inputs, which is more accurate than using them.
    """

    degree: int = 2
    _: KW_ONLY
    interaction_only: bool = False

    def _create_monomials(self, column_count: int) -> Monomials:
        return validate_monomials(column_count, self.degree, self.interaction_only)

    def _unpack_coefficients(self) -> tuple[Array, Array | float]:
        model = self._get_model()
        coefficients = order_for_users(model.get_fitted_coefficients(), model.schema.encoding)
        coefficients.flags.writeable = False
        term_count = coefficients.shape[1] - 1
        if term_count != self.n_features_in_ and _is_called_by_feature_selector():
            raise ValueError(
                f"PolynomialRegression.coef_ has one entry for each of {term_count} terms, but "
                f"feature selection needs one for each of the {self.n_features_in_} columns of X. "
                "Select among terms with PolynomialFeatures and LinearRegression, or among columns "
                "with SequentialFeatureSelector or a callable importance_getter."
            )
        return unpack_coefficients(coefficients, model.schema.target_shape)

    def _assign_coefficients(self, columns: slice | int, values: Array) -> None:
        raise NotAvailableError(
            "PolynomialRegression.coef_ and intercept_ are read-only, because predict uses the "
            "coefficients of centered inputs. To assign coefficients, use PolynomialFeatures with "
            "LinearRegression."
        )

    def _format_term_names(self, input_names: list[str] | None) -> list[str]:
        return self._get_model().format_term_names(input_names)


def _is_called_by_feature_selector() -> bool:
    """RFE and SelectFromModel read coef_ without checking its length, and provide no hook."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__", "") == __package__:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_get_feature_importances"
