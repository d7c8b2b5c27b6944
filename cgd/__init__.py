"""Linear models and small neural networks, by gradient descent and in closed form."""

import sys

from cgd._backends import show_config
from cgd._exceptions import DivergenceError, NotAvailableError, SeparationWarning
from cgd._functions.evaluation import gradient, quadratic_cost, sum_squared_error
from cgd._functions.fit import Fit
from cgd._functions.gradient_descent import batch_gd, minibatch_gd, sgd
from cgd._functions.least_squares import least_squares
from cgd._functions.minimize import minimize

# scikit-learn takes most of a second to import, so these load on first use.
# isort: split
lazy from sklearn.exceptions import ConvergenceWarning

lazy from cgd import plot
lazy from cgd._estimators.glm import (
    GammaRegressor,
    HuberRegressor,
    LogisticRegression,
    PoissonRegressor,
    QuantileRegressor,
    TweedieRegressor,
)
lazy from cgd._estimators.gradient_descent import GDClassifier, GDRegressor
lazy from cgd._estimators.least_squares import LinearRegression, PolynomialRegression
lazy from cgd._estimators.mlp import MLPClassifier, MLPRegressor
lazy from cgd._estimators.path import RegularizationPath as RegularizationPath
lazy from cgd._estimators.path import regularization_path
lazy from cgd._estimators.search import PenaltySearchCV
lazy from cgd._report import Report as Report

__version__ = "0.2.0"
__all__ = [
    "ConvergenceWarning",
    "DivergenceError",
    "Fit",
    "GDClassifier",
    "GDRegressor",
    "GammaRegressor",
    "HuberRegressor",
    "LinearRegression",
    "LogisticRegression",
    "MLPClassifier",
    "MLPRegressor",
    "NotAvailableError",
    "PenaltySearchCV",
    "PoissonRegressor",
    "PolynomialRegression",
    "QuantileRegressor",
    "SeparationWarning",
    "TweedieRegressor",
    "batch_gd",
    "create_instance",
    "gradient",
    "least_squares",
    "minibatch_gd",
    "minimize",
    "plot",
    "quadratic_cost",
    "regularization_path",
    "sgd",
    "show_config",
    "sum_squared_error",
]


def create_instance(class_name: str) -> object:
    """Return an uninitialized instance of a public class. Pickles call this."""
    return object.__new__(getattr(sys.modules[__name__], class_name))
