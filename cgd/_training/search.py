"""Paths on all rows and on each fold, in parallel, and the choice of a penalty from them."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
lazy from scipy import sparse
lazy from tqdm.auto import tqdm

from cgd._backends import get_backend
from cgd._backends.protocol import Backend
from cgd._data.coefficients import order_for_users
from cgd._data.encoding import Encoding
from cgd._exceptions import emit_warning
from cgd._penalties import Penalty
from cgd._training.path import PathProblem, Solutions
from cgd._types import Array

MAX_FINAL_DECREASE = 0.01  # of the test loss, over the last tenth of a grid

type CreateLoss = Callable[[int, Backend], Callable[[Solutions], Array]]


class SparseSolutions(NamedTuple):
    indices: Array
    solutions: Solutions  # with only the coefficients at `indices`
    shape: tuple[int, ...]


def _compress_solutions(solutions: Solutions) -> SparseSolutions:
    values = solutions.coefficients
    indices = np.flatnonzero(values != 0)
    nonzero = solutions._replace(coefficients=values.flat[indices])
    return SparseSolutions(indices, nonzero, values.shape)


def get_solution(path: list[SparseSolutions], index: int) -> Solutions:
    for indices, solutions, shape in path:
        if index < shape[0]:
            coefficients = np.zeros(shape)
            coefficients.flat[indices] = solutions.coefficients
            return solutions._replace(coefficients=coefficients).take(index)
        index -= shape[0]
    raise IndexError(index)


def solve_paths(
    problem: PathProblem,
    penalties: Array,
    l1_ratio: float,
    create_loss: CreateLoss,
    backend_name: str,
    verbose: bool,
) -> tuple[list[SparseSolutions], Array]:
    """Return the path on all rows, and the test losses, shape (penalty_count, fold_count)."""
    (_, scales, _, is_positive), folds = problem.penalty, [None, *range(len(problem.test_weights))]
    sequence = [
        Penalty(p * (1 - l1_ratio), scales, p * l1_ratio, is_positive) for p in penalties.tolist()
    ]
    thread_count, is_cancelled = problem.executor.backend.get_thread_limit(), threading.Event()
    backend = get_backend(backend_name, max(1, thread_count // len(folds)))
    bar = tqdm(total=len(folds) * len(sequence), unit="fit") if verbose else None
    failures: list[float] = []

    @np.errstate(all="ignore")
    def solve_path(fold: int | None) -> list[Any]:
        convert = _compress_solutions if fold is None else create_loss(fold, backend)
        results: list[object] = []
        index = 0
        for solutions in problem.iterate_solutions(fold, sequence, backend):
            failures.extend([] if solutions.has_converged else [penalties[index]])
            results.append(convert(solutions))
            index += len(solutions.coefficients)
            if bar is not None:
                bar.update(len(solutions.coefficients))
            if is_cancelled.is_set():
                break
        return results

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            is_parallel = thread_count > 1 and len(folds) > 1
            path, *losses = (pool.map if is_parallel else map)(solve_path, folds)
        finally:
            is_cancelled.set()
            if bar is not None:
                bar.close()
    if failures:
        emit_warning(
            f"Some fits did not converge, at penalties up to {max(failures):.3g}. Raise "
            "max_iter or tol, or end the penalties sooner.",
            ConvergenceWarning,
        )
    return path, np.array([np.concatenate(parts) for parts in losses]).T


def stack_solutions(
    path: list[SparseSolutions], encoding: Encoding | None, is_sparse: bool, has_outputs: bool
) -> tuple[Any, Array]:
    """Return coef and intercept with one row for each penalty, and an axis if `has_outputs`."""
    (count, width), starts = path[0].shape[1:], np.cumsum([0, *(part.shape[0] for part in path)])
    indices = [part.indices + i * count * width for part, i in zip(path, starts, strict=False)]
    rows, outputs, columns = np.unravel_index(np.concatenate(indices), (starts[-1], count, width))
    values = np.concatenate([part.solutions.coefficients for part in path])
    order, positions = order_for_users(np.arange(width), encoding), np.full(width, -1)
    positions[order] = np.arange(len(order))
    is_intercept, intercept = columns == width - 1, np.zeros((starts[-1], count))
    intercept[rows[is_intercept], outputs[is_intercept]] = values[is_intercept]
    axes, is_coef = [0, 1, 2] if has_outputs else [0, 2], ~is_intercept & (positions[columns] >= 0)
    coordinates = np.array([rows, outputs, positions[columns]])[axes]
    shape = starts[-1], count, len(order) - 1
    coef = sparse.coo_array(
        (values[is_coef], tuple(coordinates[:, is_coef])), [shape[i] for i in axes]
    )
    coef = (coef if has_outputs else coef.tocsr()) if is_sparse else coef.toarray()
    return coef, intercept if has_outputs else intercept[:, 0]


def pool_losses(losses: Array, weights: Array) -> tuple[Array, Array]:
    """Return each penalty's weighted mean over the folds, and its standard error."""
    with np.errstate(all="ignore"):
        means = np.average(losses, axis=1, weights=weights)
        variances = np.average((losses - means[:, None]) ** 2, axis=1, weights=weights)
    return means, np.sqrt(variances / max(1, len(weights) - 1))


def select_penalty(losses: Array, weights: Array, is_within_error: bool) -> int:
    means, errors = pool_losses(losses, weights)
    if not np.isfinite(means).any():
        raise ValueError("No penalty has a finite loss or score in every fold of cv.")
    best = int(np.nanargmin(means))
    return int(np.argmax(means <= means[best] + errors[best])) if is_within_error else best


def warn_of_short_grid(losses: Array, weights: Array, penalties: Array) -> None:
    """An elastic net's grid follows the units of y, which its L2 part does not have."""
    means = pool_losses(losses, weights)[0]
    earlier = means[(len(means) - 1) * 9 // 10]
    if means[-1] == means.min() and earlier - means[-1] > MAX_FINAL_DECREASE * abs(means[-1]):
        emit_warning(
            f"The test loss is still falling at the smallest penalty, {penalties[-1]:.3g}, so the "
            "model may be underfitted. Pass smaller values as penalties, or raise l1_ratio."
        )
