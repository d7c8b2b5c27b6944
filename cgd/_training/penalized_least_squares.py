"""The closed form under `l1`, `positive` or `standardize`."""

from cgd._data.basis import Monomials
from cgd._data.dataset import Dataset
from cgd._models.linear import LeastSquaresModel
from cgd._reductions.executor import Executor, Reduction
from cgd._reductions.levels import LevelReduction, Summary
from cgd._reductions.qr.reduction import QRReduction
from cgd._solvers.coordinate_descent import check_coordinate_count
from cgd._solvers.direct.penalized import solve_penalized
from cgd._solvers.direct.solver import LeastSquaresSolution
from cgd._solvers.iteration import IterationConfig
from cgd._training import exact
from cgd._training.problem import Problem

MAX_SUMMARIZED_COLUMNS = 1024  # beyond which passes over a working set are faster
EXACT_CONFIG = IterationConfig(1000, tol=1e-16, max_epochs_without_improvement=1)


def choose_reduction(dataset: Dataset, problem: Problem) -> Reduction[Summary] | None:
    """Return None unless the problem is least squares on few enough columns to summarize."""
    terms: Monomials | None = problem.monomials
    # A path on a tall table ends with most columns non-zero. Dask's row count is given as 0.
    is_dense_path = problem.penalty.is_path and not 0 < dataset.row_count <= dataset.column_count
    limit = MAX_SUMMARIZED_COLUMNS * (2 if is_dense_path else 1)
    if terms is None or (terms.degree == 1 and dataset.column_count > limit):
        return None
    check_coordinate_count(terms.count + dataset.X.level_count)
    reduction = QRReduction(terms, problem.fit_intercept, problem.penalty.l2 or 0)
    return LevelReduction(reduction) if dataset.X.level_count else reduction  # type: ignore[return-value]


def fit_penalized_model(
    executor: Executor, problem: Problem, backend_name: str
) -> LeastSquaresModel:
    summary, options = None, problem.penalty
    if reduction := choose_reduction(executor.dataset, problem):
        summary, encoding = executor.reduce(reduction), executor.dataset.schema.encoding
        solution = solve_penalized(executor.backend, summary, encoding, options)
    else:
        solver = exact.solve_problem(executor, problem, EXACT_CONFIG, None)
        coefficients = exact.get_canonical_coefficients(solver.get_parameters(), solver.inner)
        solution = LeastSquaresSolution(coefficients)
    schema = executor.dataset.schema
    return LeastSquaresModel(
        schema, summary, options.l2 or 0, backend_name, solution, penalty=options
    )
