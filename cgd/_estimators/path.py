"""Regularization paths."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from cgd._data.coefficients import order_for_users
from cgd._estimators.glm import ExactEstimator
from cgd._estimators.least_squares import LinearRegression
from cgd._pickling import PicklesByPublicName
from cgd._training import search
from cgd._training.path import PathProblem, Solutions, create_path_problem
from cgd._types import Array, Data
from cgd._validation import raise_invalid_parameter, validate_float, validate_integer

type Searchable = LinearRegression | ExactEstimator


@dataclass(eq=False)
class RegularizationPath(PicklesByPublicName):
    """The fits at a descending sequence of penalties, in raw units.

    Attributes
    ----------
    penalties : (p,)
    coef : (p, d), or (p, k, d) for several outputs or over two classes
        Sparse if X is.
    intercept : (p,) or (p, k)
    feature_names : (d,)
        As `get_feature_names_out` gives them, or None if they are "x0", "x1" and so on.
    scales : (d,)
        What each coefficient is multiplied by in the penalty.
    output_names : (k,) or None
    """

    penalties: Array
    coef: Any
    intercept: Array
    feature_names: Array | None
    scales: Array
    output_names: list[str] | None


def validate_search(estimator: object, l1_ratio: Any, penalties: Any) -> tuple[float, int | Array]:
    if not isinstance(estimator, LinearRegression | ExactEstimator):
        kinds = (
            "LinearRegression, PolynomialRegression, LogisticRegression or another exact estimator"
        )
        raise_invalid_parameter("estimator", f"an instance of cgd's {kinds}", estimator)
    is_number = isinstance(l1_ratio, numbers.Real) and not isinstance(l1_ratio, bool)
    if not (is_number and 0 <= l1_ratio <= 1):
        raise_invalid_parameter("l1_ratio", "a number from 0 to 1", l1_ratio)
    if isinstance(penalties, numbers.Integral):
        return float(l1_ratio), validate_integer("penalties", penalties)
    if np.ndim(penalties) != 1 or not len(penalties):
        raise_invalid_parameter(
            "penalties", "a count, or a non-empty sequence of numbers", penalties
        )
    values = np.asarray(penalties, object).tolist()
    values = [validate_float(f"penalties[{i}]", value) for i, value in enumerate(values)]
    return float(l1_ratio), np.sort(values)[::-1].copy()


def create_fitted_clone(
    estimator: Searchable, problem: PathProblem, solution: Solutions, l1: float, l2: float
) -> Any:
    options = problem.problem.penalty
    standardize = options.standardize is not False
    options = options._replace(l2=l2, standardize=standardize, l1=l1, is_path=False)
    fitted = clone(estimator)
    fitted.l1, fitted.l2, fitted.standardize = l1, l2, standardize
    fitted._commit_model(problem.create_model(solution, options, estimator.backend))
    return fitted


def create_path(
    estimator: Searchable,
    problem: PathProblem,
    penalties: Array,
    path: list[search.SparseSolutions],
) -> RegularizationPath:
    schema, X, first = problem.schema, problem.executor.dataset.X, search.get_solution(path, 0)
    has_outputs = first.coefficients.shape[1] > 1 or bool(
        schema.target_shape and problem.problem.monomials
    )
    is_sparse = X.is_sparse and not X.is_columnar
    coef, intercept = search.stack_solutions(path, schema.encoding, is_sparse, has_outputs)
    names, terms = None, problem.problem.monomials
    if schema.column_labels or schema.encoding or (terms and terms.degree > 1):
        names = create_fitted_clone(estimator, problem, first, 0, 0).get_feature_names_out()
    scales = (
        np.append(np.broadcast_to(problem.penalty.squared_scales, len(problem.variances)), 0) ** 0.5
    )
    scales = order_for_users(scales, schema.encoding)[:-1]
    classes, count = first.task.classes, first.coefficients.shape[1]
    outputs = [f"output {k}" for k in range(count)] if classes is None else list(map(str, classes))
    return RegularizationPath(
        penalties, coef, intercept, names, scales, outputs if has_outputs else None
    )


def regularization_path(
    estimator: Any,
    X: Data,
    y: Data,
    *,
    l1_ratio: float = 1.0,
    penalties: int | Iterable[float] = 100,
    sample_weight: Data = None,
    offset: Data = None,
) -> RegularizationPath:
    """Fit `estimator` at each penalty p, with ``l1 = p * l1_ratio`` and ``l2 = p - l1``.

    `penalties` is the values, or their count on a geometric grid that begins where every
    coefficient is 0. `estimator` itself is not changed.
    """
    l1_ratio, grid = validate_search(estimator, l1_ratio, penalties)
    columns = {} if offset is None else {"offset": offset}
    with np.errstate(all="ignore"):
        problem = create_path_problem(*estimator._read_problem(X, y, sample_weight, columns))
        grid = problem.create_grid(grid, l1_ratio) if isinstance(grid, int) else grid
    options = (
        problem.create_test_loss,
        estimator.backend,
        bool(getattr(estimator, "verbose", False)),
    )
    return create_path(
        estimator, problem, grid, search.solve_paths(problem, grid, l1_ratio, *options)[0]
    )
