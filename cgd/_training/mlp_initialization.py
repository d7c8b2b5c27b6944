"""A network's scaler, parameters and optimizer state at the start of a call."""

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import MLPState
from cgd._data.arrays import read_parameter
from cgd._data.coefficients import order_for_model, order_for_users
from cgd._data.encoding import Encoding
from cgd._data.transforms import AffineTransform
from cgd._losses import HuberLoss, Loss, PinballLoss, TweedieLoss
from cgd._models.mlp import MLPModel
from cgd._models.scaler import MLPScaler, create_scaler
from cgd._models.task import Task
from cgd._reductions.moments import Moments, compute_moments, extend_moments
from cgd._solvers.outliers import Outliers, find_outliers, find_stream_outliers
from cgd._training.context import FitContext
from cgd._types import Array, Data

MIN_STREAM_ROW_COUNT = 3  # before the scaling of a stream can identify outliers
MIN_CHUNK_ROW_COUNT = 10  # for a chunk to identify its own
MIN_CONVERTED_ROW_COUNT = 30  # parameters trained under a scaler from fewer rows are not converted
TARGET_SAMPLE_ROWS = 1023
MAX_WEIGHT_GROWTH = 100  # when the standard deviation of a weight's input or output changes

type MLPContext = FitContext[MLPModel]


def needs_scaler(previous: MLPModel | None, standardize: bool) -> bool:
    return bool(previous.moments if previous else standardize)


def choose_scaler(
    context: MLPContext, standardize: bool, task: Task, dtype: np.dtype
) -> tuple[Moments | None, MLPScaler, Outliers]:
    previous, backend, outliers = context.previous_model, context.backend, Outliers()
    scaler, previous_moments = (
        (previous.scaler, previous.moments) if previous else (MLPScaler(), None)
    )
    if not needs_scaler(previous, standardize):
        return None, scaler, outliers
    scales_inputs = previous is None or scaler.inputs.scale is not None
    dataset = context.dataset if task.classes is None else context.dataset.with_targets(None)
    is_robust = scales_inputs and context.options.learning_rate is None
    row_count = previous_moments.row_count if previous_moments and context.is_partial_fit else 0
    if is_robust and previous and row_count >= MIN_STREAM_ROW_COUNT:
        outliers = find_stream_outliers(
            dataset, scaler.inputs, row_count, previous.outlier_fraction
        )
        # The previous scaling is no reference after a shift, or for a constant column.
        has_shifted = outliers.stream_fraction > previous.outlier_fraction
        is_robust = outliers.z_scores is None and (has_shifted or not np.all(scaler.inputs.scale))
    if outliers.z_scores is not None:
        dataset.check_finite()
    inliers = outliers.exclude_rows(dataset)
    if inliers.total_weight == 0:
        return previous_moments, scaler, outliers
    moments = extend_moments(previous_moments, backend, inliers)
    if is_robust and dataset.row_count >= MIN_CHUNK_ROW_COUNT:
        chunk_moments = compute_moments(backend, dataset) if previous_moments else moments
        outliers = outliers._replace(z_scores=find_outliers(dataset, chunk_moments).z_scores)
        if outliers.z_scores is not None:
            moments = extend_moments(previous_moments, backend, outliers.exclude_rows(dataset))
    rows = (
        dataset.sample_row_indices(TARGET_SAMPLE_ROWS)
        if isinstance(task.loss, HuberLoss | PinballLoss)
        else slice(0)
    )
    return *update_scaler(context, moments, task, context.dataset.targets[rows], dtype), outliers


def update_scaler(
    context: MLPContext, moments: Moments, task: Task, y: Array, dtype: np.dtype
) -> tuple[Moments | None, MLPScaler]:
    """`moments` include the previous model's. A robust loss needs a sample `y` of the targets."""
    previous, d = context.previous_model, context.dataset.column_count
    scales_inputs = previous is None or previous.scaler.inputs.scale is not None
    centers_sparse = previous is None or previous.scaler.inputs.shift is not None
    updated = create_scaler(moments, d, scales_inputs, centers_sparse, dtype)
    updated = _adapt_to_loss(updated, task.loss, y, moments.mean[d:], previous)
    if previous and context.is_partial_fit and previous.scaler.is_close_to(updated):
        return moments, previous.scaler
    if previous and not context.is_partial_fit and previous.scaler.is_comparable_to(updated):
        return previous.moments, previous.scaler
    return moments, updated


def _adapt_to_loss(
    scaler: MLPScaler, loss: Loss, y: Array, mean: Array, previous: MLPModel | None
) -> MLPScaler:
    """A log link needs targets of mean 1, and a robust loss needs a scale that ignores outliers."""
    if isinstance(loss, TweedieLoss):
        return MLPScaler(
            scaler.inputs, AffineTransform(0 * mean, 1 / np.where(mean > 0, mean, 1)), True
        )
    if not isinstance(loss, HuberLoss | PinballLoss):
        return scaler
    previous_moments, outputs = previous and previous.moments, slice(-len(mean), None)
    if previous and previous_moments and previous_moments.row_count >= MIN_CONVERTED_ROW_COUNT:  # noqa: SIM102
        if previous_moments.variance[outputs].all():
            return scaler._replace(targets=previous.scaler.targets)
    if len(y) < MIN_CHUNK_ROW_COUNT:
        return scaler
    y = y.astype(np.float64)
    deviations = np.abs(y - (median := np.median(y, axis=0)))
    # A normal distribution's standard deviation.
    robust_deviation = 1.4826 * np.median(deviations, axis=0)
    robust_deviation = np.where(robust_deviation > 0, robust_deviation, deviations.mean(axis=0))
    return scaler._replace(
        targets=AffineTransform(median, 1 / np.where(robust_deviation > 0, robust_deviation, 1))
    )


def initialize_parameters(
    context: MLPContext,
    layout: MLPLayout,
    scaler: MLPScaler,
    moments: Moments | None,
    is_replayed: bool,
    dtype: np.dtype,
) -> Array:
    """Return a new array, so that a call that fails leaves the previous model valid."""
    previous = context.previous_model
    if previous is None:
        parameters = layout.draw_parameters(context.history.seed, dtype)
        if moments and scaler.inputs.scale is not None and not context.is_partial_fit:
            # Training hardly moves the weights of a column that hardly varies, so they start small.
            deviation = np.sqrt(moments.variance[: layout.sizes[0]]) * scaler.inputs.scale
            layout.split_layers(parameters)[0][:-1] *= np.minimum(1, 3 * deviation)[:, None]
        return parameters
    row_count = previous.moments.row_count if previous.moments else 0
    # Replay relearns the function instead, since a trend would inflate converted weights.
    if scaler is previous.scaler or row_count < MIN_CONVERTED_ROW_COUNT or is_replayed:
        return layout.allocate_parameters(dtype, previous.state.parameters)
    layers = layout.split_layers(previous.state.parameters)
    return layout.join_layers(
        scaler.convert_layers(layers, previous.scaler, MAX_WEIGHT_GROWTH), dtype
    )


def assign_layers(
    layout: MLPLayout,
    scaler: MLPScaler,
    encoding: Encoding | None,
    parameters: Array,
    coefs: Data,
    intercepts: Data,
) -> Array:
    """Return parameters with the user's values. Omitted intercepts are 0; omitted weights stay."""
    layers = MLPScaler().convert_layers(layout.split_layers(parameters), scaler)
    layers[0] = order_for_users(layers[0].T, encoding).T
    for name, values in ("initial_coefs", coefs), ("initial_intercepts", intercepts):
        if values is not None and len(values) != len(layers):
            raise ValueError(
                f"{name} needs an array for each of {len(layers)} layers, not {len(values)}."
            )
    for i, layer in enumerate(layers):
        if coefs is not None:
            layer[:-1] = read_parameter(coefs[i], f"initial_coefs[{i}]", layer[:-1].shape)
        layer[-1] = 0
        if intercepts is not None:
            layer[-1] = read_parameter(intercepts[i], f"initial_intercepts[{i}]", layer[-1].shape)
    layers[0] = order_for_model(layers[0].T, encoding).T
    return layout.join_layers(scaler.convert_layers(layers, MLPScaler()), parameters.dtype)


def initialize_optimizer(
    layout: MLPLayout, parameters: Array, previous: MLPState | None, is_adam: bool, momentum: float
) -> MLPState:
    """Copy the `previous` moments and step count, if they are of the same optimizer."""
    if previous is None or is_adam != (previous.second_moment is not None):
        previous = MLPState(parameters)
    state, dtype = MLPState(parameters, step_count=previous.step_count), parameters.dtype
    if is_adam or momentum:
        state.velocity = layout.allocate_parameters(dtype, previous.velocity)
    if is_adam:
        state.second_moment = layout.allocate_parameters(dtype, previous.second_moment)
    return state
