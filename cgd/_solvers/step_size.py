"""The column scaling and the learning rate that make stochastic steps on a linear model stable."""

import numpy as np

from cgd._backends.protocol import Backend, SGDConfig
from cgd._data.dataset import Dataset
from cgd._data.transforms import AffineTransform
from cgd._linalg import compute_inverse_sqrt
from cgd._losses import SQUARED_ERROR
from cgd._reductions.moments import DENSE_COLUMN_THRESHOLD, Moments
from cgd._types import Array

MIN_CURVATURE_SAMPLE_ROWS = 512
MIN_RELIABLE_COUNT = 8  # of a sparse column's stored values
MIN_RELATIVE_SQUARE = 0.1


def choose_transform(
    moments: Moments, d: int, fit_intercept: bool, l2: Array | float, typical_square: float
) -> AffineTransform:
    """Give each of the `d` coefficients a curvature of 1.

    A sparse column's first few values may be small by chance, and would give it a huge
    coefficient. If they are far below a typical stored value, that value sets its scale.
    """
    mean, variance = moments.mean[:d], moments.variance[:d]
    if moments.column_density is None and fit_intercept:
        curvature = (
            variance if isinstance(l2, float) and not l2 else (variance + l2) * (variance > 0)
        )
        return AffineTransform(mean, compute_inverse_sqrt(curvature))
    density = moments.get_column_density()
    shift = mean * ((density > DENSE_COLUMN_THRESHOLD) & fit_intercept)
    squares, penalty = variance + (mean - shift) ** 2, l2 / np.where(density > 0, density, 1)
    is_varying, counts = squares > 0, np.maximum(density * moments.row_count, 1)
    if typical_square:
        is_rare = (counts < MIN_RELIABLE_COUNT) & (shift == 0)
        is_rare &= squares < MIN_RELATIVE_SQUARE * typical_square * density
        squares = np.maximum(squares, typical_square * is_rare * density / (counts * counts))
    return AffineTransform(shift, compute_inverse_sqrt(squares + penalty) * is_varying)


def compute_mean_squared_norm(moments: Moments, transform: AffineTransform) -> float:
    """Return the mean ‖x‖² of the transformed rows."""
    assert transform.scale is not None
    d = len(transform.scale)
    squares = moments.variance[:d] + (moments.mean[:d] - transform.shift) ** 2
    return float(np.einsum("j,j,j", squares, transform.scale, transform.scale))


def choose_learning_rate(
    backend: Backend,
    dataset: Dataset,
    config: SGDConfig,
    mean_squared_norm: float,
    variance_multiplier: float,
) -> float:
    """Return 1 / (λ + variance_multiplier × mean ‖x‖² / m), with the curvature λ of a sample."""
    trace, batch_size = mean_squared_norm + 1 + (config.penalty is not None), config.batch_size
    gradient_variance = trace * variance_multiplier
    if batch_size == 1:
        return (1 - config.momentum) / gradient_variance
    if batch_size < dataset.row_count:
        dataset = dataset.sample_rows(max(MIN_CURVATURE_SAMPLE_ROWS, batch_size))
    curvature = min(trace, max(1, estimate_max_curvature(backend, dataset, config, 8)))
    return (1 - config.momentum) / (curvature + gradient_variance / batch_size)


def estimate_max_curvature(
    backend: Backend, dataset: Dataset, config: SGDConfig, pass_count: int
) -> float:
    """Return the Hessian's largest eigenvalue in the transformed columns, by power iteration."""
    dataset, shift = dataset.with_targets(None), config.transform.shift
    apply_scale = AffineTransform(None, config.transform.scale).unscale_coefficients
    direction, curvature = np.sin(np.arange(1.0, dataset.column_count + 2))[None] + 0.5, 0.0
    for _ in range(pass_count):
        direction[:, -1] *= config.fit_intercept
        direction /= np.abs(direction).max() or 1
        direction = apply_scale(direction / (np.linalg.norm(direction) or 1))
        product = backend.compute_loss_gradient(dataset, SQUARED_ERROR, direction, shift)[1]
        direction = apply_scale(product / dataset.total_weight)
        direction[:, -1] *= config.fit_intercept
        curvature = float(np.hypot.reduce(direction[0]))
    return curvature + (0 if config.penalty is None else float(config.penalty.max()))


def estimate_stable_step_size(backend: Backend, dataset: Dataset, config: SGDConfig) -> float:
    """Return 1 / (m s̄ λ + max s (‖x‖² + 1 + l2)), a stable factor on a summed gradient."""
    batch_weight = min(config.batch_size, dataset.row_count) * dataset.total_weight
    limit = batch_weight / dataset.row_count * estimate_max_curvature(backend, dataset, config, 12)
    if config.batch_size < dataset.row_count:
        norms = dataset.X.compute_squared_row_norms(None, None) + 1
        norms += 0 if config.penalty is None else config.penalty.max()
        limit += float(np.max(norms * dataset.get_weights()))
    return (1 - config.momentum) / limit
