"""Reference solutions and objectives, computed independently of cgd."""

from fractions import Fraction

import numpy as np
from scipy import sparse
from scipy.sparse import linalg
from sklearn.preprocessing import PolynomialFeatures

from support.arrays import to_dense

SUBOPTIMALITY_TOLERANCE = 1e-3


def solve_with_lapack(X, y, sample_weight=None, l2=0.0, fit_intercept=True):
    """Return (coef, intercept) from np.linalg.lstsq on centered, scaled columns."""
    X, y = to_dense(X), np.asarray(y, np.float64)
    relative_weight = (
        np.ones(len(X))
        if sample_weight is None
        else np.asarray(sample_weight) / np.mean(sample_weight)
    )
    column_means, target_mean = (
        np.average(a, axis=0, weights=relative_weight) * fit_intercept for a in (X, y)
    )
    A, z = (
        (X - column_means) * np.sqrt(relative_weight)[:, None],
        ((y - target_mean).T * np.sqrt(relative_weight)).T,
    )
    if l2:
        A = np.vstack([A, np.sqrt(len(X) * l2) * np.eye(X.shape[1])])
        z = np.concatenate([z, np.zeros((X.shape[1], *z.shape[1:]))])
    norms = np.linalg.norm(A, axis=0)
    norms[norms <= 1e-14 * np.abs(column_means) * len(X) ** 0.5] = np.inf
    coef = np.linalg.lstsq(A / norms, z, rcond=1e-11)[0].T / norms
    return coef, target_mean - coef @ column_means


def compute_objective(X, y, coef, intercept, sample_weight=None, l2=0.0):
    residuals = np.reshape(y - (X @ np.asarray(coef, np.float64).T + intercept), (len(y), -1))
    return np.average((residuals**2).sum(axis=1), weights=sample_weight) / 2 + l2 / 2 * np.sum(
        coef**2
    )


def compute_rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def compute_relative_suboptimality(model, X, y, sample_weight=None, l2=0.0, fit_intercept=True):
    """Return objective(model) / minimum objective - 1."""
    minimum = compute_objective(
        X, y, *solve_with_lapack(X, y, sample_weight, l2, fit_intercept), sample_weight, l2
    )
    return compute_objective(X, y, model.coef_, model.intercept_, sample_weight, l2) / minimum - 1


def compute_ridge_lower_bound(X, y, l2, initial_coef, max_gap):
    """Return a lower bound within `max_gap` of the minimum ridge objective, for sparse X.

    SciPy's CG reduces the gradient g. By strong convexity the minimum is at least
    objective - ‖g‖² / (2 l2), so `initial_coef` affects only the iteration count.
    """
    column_means = X.T @ np.ones(len(y)) / len(y)

    def apply_hessian(vector):
        return X.T @ (X @ vector - column_means @ vector) / len(y) + l2 * vector

    hessian = linalg.LinearOperator((X.shape[1],) * 2, apply_hessian, dtype=float)
    diagonal = X.power(2).T @ np.ones(len(y)) / len(y) - column_means**2 + l2
    rhs = X.T @ (y - y.mean()) / len(y)
    options = {"rtol": 0, "atol": (2 * l2 * max_gap) ** 0.5, "M": sparse.diags_array(1 / diagonal)}
    coef, _ = linalg.cg(hessian, rhs, initial_coef, **options)
    objective = compute_objective(X, y, coef, y.mean() - column_means @ coef, l2=l2)
    return objective - np.sum((apply_hessian(coef) - rhs) ** 2) / (2 * l2)


def assert_exact(model, exact, tolerance=1e-12):
    """Compare the parameters of `model` with those of a `solve_*_exactly` result."""
    np.testing.assert_allclose(model.coef_, exact["coef"], rtol=tolerance)
    np.testing.assert_allclose(model.intercept_, exact["intercept"], rtol=tolerance)


def _reduce_rows(system):
    """Return [I, inv(A) @ B] for Fractions [A, B] with A positive definite, by Gauss-Jordan."""
    system = np.array(system, object)
    for i in range(len(system)):
        pivot_row = system[i] / system[i, i]
        system -= system[:, i, None] * pivot_row
        system[i] = pivot_row
    return system


def solve_polynomial_ridge_exactly(X, y, degree, l2):
    """Return dict(coef, intercept, predictions) from rational arithmetic."""
    to_fractions = np.frompyfunc(Fraction, 1, 1)
    powers = PolynomialFeatures(degree, include_bias=False).fit(X).powers_.astype(object)
    terms, targets = np.prod(to_fractions(X)[:, None] ** powers, axis=2), to_fractions(y)
    term_means, target_mean = terms.sum(axis=0) / len(y), targets.sum() / len(y)
    terms, is_wide = terms - term_means, len(powers) > len(y)
    gram = terms @ terms.T if is_wide else terms.T @ terms
    gram += np.diag([Fraction(l2) * len(y)] * len(gram))
    rhs = targets - target_mean if is_wide else terms.T @ targets
    solution = _reduce_rows(np.column_stack([gram, rhs]))[:, -1]
    coef = terms.T @ solution if is_wide else solution
    return {
        "coef": coef.astype(float),
        "intercept": float(target_mean - term_means @ coef),
        "predictions": (terms @ coef + target_mean).astype(float),
    }


def _to_integer_ratio(column):
    """Return (numerators as an object array, common denominator) of a numeric column."""
    pairs = [v.as_integer_ratio() for v in np.asarray(column).tolist()]
    denominator = max(d for _, d in pairs)  # denominators are powers of two
    return np.array(
        [numerator * (denominator // d) for numerator, d in pairs], dtype=object
    ), denominator


def solve_ols_exactly(X, y, sample_weight=None, degree=1):
    """Solve least squares with intercept in exact rational arithmetic (no LAPACK).

    Returns dict(coef, intercept, rmse, stderr); rounding happens only on
    return.  degree > 1 takes exact powers of a single column.  Full rank only.
    """
    X = np.asarray(X)
    row_count = len(X)
    columns = [_to_integer_ratio(X[:, j]) for j in range(X.shape[1])]
    if degree > 1:
        ((c, d),) = columns
        columns = [(c**k, d**k) for k in range(1, degree + 1)]
    columns = [(np.array([1] * row_count, dtype=object), 1), *columns, _to_integer_ratio(y)]
    weight_numerators, weight_denominator = _to_integer_ratio(
        np.ones(row_count) if sample_weight is None else sample_weight
    )
    parameter_count = len(columns) - 1
    gram = [[None] * (parameter_count + 1) for _ in columns]
    for i, (a, da) in enumerate(columns):
        weighted_column = weight_numerators * a
        for j in range(i, parameter_count + 1):
            gram[i][j] = gram[j][i] = Fraction(
                int(weighted_column.dot(columns[j][0])), weight_denominator * da * columns[j][1]
            )
    system = [
        gram[i] + [Fraction(int(i == j)) for j in range(parameter_count)]
        for i in range(parameter_count)
    ]
    system = _reduce_rows(system)
    solution = [system[i][parameter_count] for i in range(parameter_count)]
    rss = gram[parameter_count][parameter_count] - sum(
        solution[i] * gram[i][parameter_count] for i in range(parameter_count)
    )
    stderr = [
        float(rss / max(row_count - parameter_count, 1) * system[i][parameter_count + 1 + i]) ** 0.5
        for i in range(1, parameter_count)
    ]
    return {
        "coef": np.array([float(v) for v in solution[1:]]),
        "intercept": float(solution[0]),
        "rmse": float(rss / gram[0][0]) ** 0.5,
        "stderr": np.array(stderr),
    }
