"""The closed form as a function."""

from cgd._backends import get_backend
from cgd._data.basis import validate_monomials
from cgd._data.coefficients import unpack_coefficients
from cgd._data.reading import validate_dataset
from cgd._functions.fit import Fit
from cgd._reductions.executor import LocalExecutor
from cgd._reductions.qr.reduction import QRReduction
from cgd._training.least_squares import fit_least_squares
from cgd._types import BackendName, Data
from cgd._validation import validate_boolean, validate_float


def least_squares(
    X: Data,
    y: Data,
    *,
    degree: int = 1,
    fit_intercept: bool = True,
    l2: float = 0.0,
    sample_weight: Data = None,
    n_jobs: int | None = None,
    backend: BackendName = "auto",
) -> Fit:
    """Return the coefficients that minimize C + (l2 / 2) ‖coef‖², always in float64.

    Dependent columns get the solution of minimum norm in scaled columns.

    Parameters
    ----------
    X : (n, d) table, or (n,) for one feature
    y : (n,) or (n, k)
    degree : int
        Above 1, `coef` is for the powers and products of the columns, in the order of
        scikit-learn's ``PolynomialFeatures(include_bias=False)``.
    fit_intercept : bool
    l2 : float
    sample_weight : (n,), optional
    n_jobs : int, optional
        Threads. None uses the cores that the process may use. The result does not depend on it.
    backend : {"auto", "cython", "numpy"}
    """
    dataset = validate_dataset(X, y, sample_weight, accepts_1d=True)
    monomials = validate_monomials(dataset.column_count, degree, False)
    fit_intercept, l2 = validate_boolean("fit_intercept", fit_intercept), validate_float("l2", l2)
    executor = LocalExecutor(get_backend(backend, n_jobs), dataset)
    solution = fit_least_squares(executor, QRReduction(monomials, fit_intercept, l2), False)[1]
    solution.coefficients.flags.writeable = solution.basis is None  # predictions would not follow
    coef, intercept = unpack_coefficients(solution.coefficients, dataset.schema.target_shape)
    return Fit(
        coef, intercept, _schema=dataset.schema, _solution=solution if solution.basis else None
    )
