"""Gradient descent exactly as the textbook writes it, on the data as given."""

import sys
from collections.abc import Callable
from typing import Literal

import numpy as np

from cgd import _validation as validation
from cgd._backends import get_backend
from cgd._backends.protocol import SGDConfig, SGDState
from cgd._data.coefficients import choose_dtype, pack_coefficients, unpack_coefficients
from cgd._data.reading import validate_dataset
from cgd._exceptions import DivergenceError
from cgd._functions.fit import Fit
from cgd._penalties import Penalty
from cgd._reductions.derivatives import check_finite_rows
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationConfig, run_solver
from cgd._solvers.sgd import CoefficientPath, SGDSolver
from cgd._types import Array, BackendName, Data, Sampling, Seed

Reduction = Literal["mean", "sum"]
KeepPath = Literal["epoch", "step"] | None


def minibatch_gd(
    X: Data,
    y: Data,
    *,
    learning_rate: float,
    epochs: int,
    batch_size: int,
    reduction: Reduction = "mean",
    sampling: Sampling = "shuffle",
    random_state: Seed = None,
    fit_intercept: bool = True,
    l2: float = 0.0,
    sample_weight: Data = None,
    initial_coef: Data = None,
    initial_intercept: Data = None,
    keep_path: KeepPath = None,
    callback: Callable[[Fit], object] | None = None,
    verbose: bool = False,
    n_jobs: int | None = None,
    backend: BackendName = "auto",
) -> Fit:
    """For each batch B of m rows, w ← w + ρ Σ_B s [(y − h(x)) x − l2 coef].

    Parameters
    ----------
    X : (n, d) table, or (n,) for one feature
    y : (n,) or (n, k)
    learning_rate : float
        η. A rate that is too large for the data raises `DivergenceError`.
    epochs : int
    batch_size : int
        m, or n if that is less.
    reduction : {"mean", "sum"}
        ρ = η / (m s̄), where s̄ is the mean weight, or ρ = η. A short last batch has the same ρ.
    sampling : {"shuffle", "draw", "in_order"}
        Cut a new permutation into batches, draw each batch afresh, or cut the rows as given.
    random_state : int, Generator or RandomState, optional
    fit_intercept : bool
        If false, the intercept stays at its initial value.
    l2 : float
        The penalty is (l2 / 2) ‖coef‖², added to the mean cost.
    sample_weight : (n,), optional
    initial_coef, initial_intercept : optional
        Zero by default.
    keep_path : {"epoch", "step"}, optional
        Record the weights after each, in `coef_path` and `intercept_path`.
    callback : function, optional
        Called with the `Fit` so far after each epoch. A true result stops the run.
    verbose : bool
        Show a progress bar.
    n_jobs : int, optional
        Threads. None uses the cores that the process may use. The result does not depend on it.
    backend : {"auto", "cython", "numpy"}
    """
    kernels, rate = get_backend(backend, n_jobs), validation.validate_learning_rate(learning_rate)
    l2 = validation.validate_float("l2", l2)
    epochs = validation.validate_integer("epochs", epochs, 0)
    validation.validate_choice("reduction", reduction, ("mean", "sum"))
    validation.validate_choice("keep_path", keep_path, (None, "epoch", "step"))
    dataset = validate_dataset(X, y, sample_weight, accepts_1d=True)
    row_count, target_shape = dataset.row_count, dataset.schema.target_shape
    config = SGDConfig(
        min(validation.validate_integer("batch_size", batch_size), row_count),
        validation.validate_sampling(sampling, row_count),
        validation.validate_boolean("fit_intercept", fit_intercept),
        np.full(dataset.column_count, l2) if l2 else None,
    )
    coefficients = pack_coefficients(dataset, initial_coef, initial_intercept, "initial_")
    state = SGDState(coefficients.astype(choose_dtype(dataset.X), copy=False))
    history = TrainingHistory(validation.derive_seed(random_state))
    history.add_rows(row_count, dataset.total_weight)
    scale = history.compute_gradient_scale(config.batch_size) if reduction == "mean" else 1.0
    solver = SGDSolver(kernels, dataset, config, state, Penalty(l2), rate, scale)
    if keep_path:
        step_count = -(-row_count // config.batch_size) if keep_path == "step" else None
        solver.path = CoefficientPath(state.coefficients, epochs, step_count)

    def get_paths() -> tuple[Array | None, Array | None]:
        return solver.path.unpack_coefficients(target_shape) if solver.path else (None, None)

    def create_fit() -> Fit:
        coef, intercept = unpack_coefficients(
            state.coefficients.astype(dataset.X.dtype), target_shape
        )
        return Fit(coef, intercept, np.array(history.losses), *get_paths(), dataset.schema)

    iteration = IterationConfig(epochs, verbose=bool(verbose))
    if (function := validation.validate_callback(callback)) is not None:
        iteration.callback = lambda: function(create_fit())
    if epochs == 0:
        check_finite_rows(kernels, dataset)
    try:
        run_solver(solver, iteration, history)
    except DivergenceError as error:
        error.coef_path, error.intercept_path = get_paths()
        raise
    return create_fit()


def sgd(
    X: Data,
    y: Data,
    *,
    learning_rate: float,
    epochs: int,
    sampling: Sampling = "shuffle",
    random_state: Seed = None,
    fit_intercept: bool = True,
    l2: float = 0.0,
    sample_weight: Data = None,
    initial_coef: Data = None,
    initial_intercept: Data = None,
    keep_path: KeepPath = None,
    callback: Callable[[Fit], object] | None = None,
    verbose: bool = False,
    n_jobs: int | None = None,
    backend: BackendName = "auto",
) -> Fit:
    """Stochastic gradient descent: `minibatch_gd` with the mean rule and one row a step."""
    return minibatch_gd(**locals(), batch_size=1)


def batch_gd(
    X: Data,
    y: Data,
    *,
    learning_rate: float,
    epochs: int,
    reduction: Reduction = "mean",
    fit_intercept: bool = True,
    l2: float = 0.0,
    sample_weight: Data = None,
    initial_coef: Data = None,
    initial_intercept: Data = None,
    keep_path: KeepPath = None,
    callback: Callable[[Fit], object] | None = None,
    verbose: bool = False,
    n_jobs: int | None = None,
    backend: BackendName = "auto",
) -> Fit:
    """Batch gradient descent: `minibatch_gd` with one step an epoch, on all the rows."""
    return minibatch_gd(**locals(), batch_size=sys.maxsize, sampling="in_order", random_state=0)
