"""The choice of a penalty by cross-validation."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from cgd._backends.protocol import Backend
from cgd._data.frames import check_row_order, is_dask
from cgd._data.labels import read_labels
from cgd._data.reading import is_scalar
from cgd._estimators.path import create_fitted_clone, create_path, validate_search
from cgd._exceptions import emit_warning
from cgd._pickling import PicklesByPublicName
from cgd._reductions.folds import attach_folds, encode_splits
from cgd._training import search
from cgd._training.path import PathProblem, Solutions, create_path_problem
from cgd._types import Array, Data
from cgd._validation import raise_invalid_parameter, validate_choice

OFFSET_METHODS = "predict", "predict_proba", "predict_log_proba", "decision_function"


def _accepts_weights(scorer: Callable[..., float]) -> bool:
    """scikit-learn's scorers take any keyword, and pass it to their metric."""
    return "sample_weight" in inspect.signature(getattr(scorer, "_score_func", scorer)).parameters


def _delegate(name: str) -> Any:
    def call_best_estimator(self: PenaltySearchCV, X: Data, *, offset: Data = None) -> Any:
        return getattr(self._get_best(), name)(X, **{} if offset is None else {"offset": offset})

    call_best_estimator.__name__ = name
    call_best_estimator.__doc__ = f"Call `best_estimator_.{name}`."
    return available_if(lambda self: hasattr(self.estimator, name))(call_best_estimator)


def _forward_attribute(name: str) -> property:
    return property(lambda self: getattr(self._get_best(), name))


@dataclass(eq=False, repr=False)
class PenaltySearchCV(PicklesByPublicName, MetaEstimatorMixin, BaseEstimator):
    """Chooses the penalty of an exact estimator by cross-validation, and predicts with it.

    Parameters
    ----------
    estimator
        `LinearRegression`, `PolynomialRegression`, `LogisticRegression` or one of its kind.
    l1_ratio, penalties
        As for `regularization_path`.
    cv : int, splitter or list of (training, test) indices
    scoring : str or callable, optional
        As in scikit-learn. By default the folds measure the estimator's own mean loss.
    selection : {"best", "one_se"}
        "one_se" takes the largest penalty within one standard error of the best.
    verbose : bool

    Attributes
    ----------
    penalty_, penalties_
    cv_losses_ : (penalties, folds)
        With `scoring`, the negated scores.
    fold_weights_ : (folds,)
        The total weights of the test sets, by which the losses are pooled.
    path_ : RegularizationPath
    best_estimator_
    """

    estimator: Any
    _: KW_ONLY
    l1_ratio: float = 1.0
    penalties: int | Iterable[float] = 100
    cv: Any = 5
    scoring: str | Callable[..., float] | None = None
    selection: Literal["best", "one_se"] = "best"
    verbose: bool = False

    def __sklearn_tags__(self) -> Tags:
        return copy.deepcopy(get_tags(self.estimator))

    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        offset: Data = None,
        groups: Data = None,
    ) -> Self:
        """Fit a table or a Dask collection. `groups` is for the splitter."""
        estimator = self.estimator
        l1_ratio, grid = validate_search(estimator, self.l1_ratio, self.penalties)
        is_within_error = validate_choice("selection", self.selection, ("best", "one_se")) != "best"
        scorer = None if self.scoring is None else self._validate_scoring(X, sample_weight)
        with np.errstate(all="ignore"):
            problem, membership = self._read_folds(X, y, sample_weight, offset, groups)
            penalties = problem.create_grid(grid, l1_ratio) if isinstance(grid, int) else grid
        create_loss: search.CreateLoss = problem.create_test_loss
        if scorer:
            inputs = X, y, sample_weight if _accepts_weights(scorer) else None, offset
            create_loss = functools.partial(
                self._create_test_score, scorer, problem, membership, inputs
            )
        path, losses = search.solve_paths(
            problem, penalties, l1_ratio, create_loss, estimator.backend, bool(self.verbose)
        )
        best = search.select_penalty(losses, problem.test_weights, is_within_error)
        if isinstance(grid, int) and 0 < l1_ratio < 1:
            search.warn_of_short_grid(losses, problem.test_weights, penalties)
        penalty = float(penalties[best])
        strengths = penalty * l1_ratio, penalty * (1 - l1_ratio)
        self.__dict__.update(
            penalty_=penalty,
            penalties_=penalties,
            cv_losses_=losses,
            fold_weights_=problem.test_weights,
            path_=create_path(estimator, problem, penalties, path),
            best_estimator_=create_fitted_clone(
                estimator, problem, search.get_solution(path, best), *strengths
            ),
        )
        return self

    def _read_folds(
        self, X: Data, y: Data, sample_weight: Data, offset: Data, groups: Data
    ) -> tuple[PathProblem, Array]:
        columns = {} if offset is None else {"offset": offset}
        executor, problem, config = self.estimator._read_problem(X, y, sample_weight, columns)
        row_count = executor.get_row_ranges()[-1].stop
        if is_dask(X):  # only y and the groups are gathered, for the splitter
            y, groups = (data.compute() if is_dask(data) else data for data in (y, groups))
            X = np.empty((row_count, 0))
        check_row_order(X=X, groups=groups)
        membership = self._split_rows(X, y, groups, row_count)
        executor = attach_folds(executor, membership)
        return create_path_problem(executor, problem, config, membership), membership

    def _split_rows(self, X: Data, y: Data, groups: Data, row_count: int) -> Array:
        y = read_labels(y) if (has_classes := is_classifier(self.estimator)) else y
        splitter = check_cv(self.cv, y, classifier=has_classes)
        return encode_splits(splitter.split(X, y, groups), row_count)

    def _validate_scoring(self, X: Data, sample_weight: Data) -> Callable[..., float]:
        if not (isinstance(self.scoring, str) or callable(self.scoring)):
            raise_invalid_parameter("scoring", "None, one name or one callable", self.scoring)
        if is_dask(X):
            raise ValueError("scoring needs its test rows in memory. On Dask, use scoring=None.")
        scorer = check_scoring(self.estimator, self.scoring)
        if sample_weight is not None and not _accepts_weights(scorer):
            emit_warning("scoring takes no sample_weight, so each fold's score is unweighted.")
        return scorer

    def _create_test_score(
        self,
        scorer: Callable[..., float],
        problem: PathProblem,
        membership: Array,
        inputs: tuple[Data, ...],
        fold: int,
        _: Backend,
    ) -> Callable[[Solutions], Array]:
        rows = np.flatnonzero(membership[:, fold] & 1)
        X, y, weights, offset = (
            data if data is None or is_scalar(data) else _safe_indexing(indexable(data)[0], rows)
            for data in inputs
        )
        options = {} if weights is None else {"sample_weight": np.broadcast_to(weights, len(rows))}

        def compute_loss(solution: Solutions) -> float:
            fitted = create_fitted_clone(self.estimator, problem, solution, 0, 0)
            for name in OFFSET_METHODS if offset is not None else ():
                if method := getattr(fitted, name, None):
                    setattr(
                        fitted,
                        name,
                        functools.wraps(method)(functools.partial(method, offset=offset)),
                    )
            return -scorer(fitted, X, y, **options)

        return lambda batch: np.array([compute_loss(batch.take(i)) for i in range(len(batch[0]))])

    def _get_best(self) -> Any:
        check_is_fitted(self)
        return vars(self)["best_estimator_"]

    predict, predict_proba, predict_log_proba, decision_function = map(_delegate, OFFSET_METHODS)
    coef_, intercept_, classes_, categories_, n_features_in_, feature_names_in_ = map(
        _forward_attribute,
        ("coef_", "intercept_", "classes_", "categories_", "n_features_in_", "feature_names_in_"),
    )

    def score(self, X: Data, y: Data, sample_weight: Data = None, *, offset: Data = None) -> float:
        """Call `best_estimator_.score`."""
        return self._get_best().score(
            X, y, sample_weight, **{} if offset is None else {"offset": offset}
        )

    def get_feature_names_out(self, input_features: Iterable[str] | None = None) -> Array:
        """Return the name of each coefficient."""
        return self._get_best().get_feature_names_out(input_features)
