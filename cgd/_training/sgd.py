"""The setup of stochastic steps on a linear model: scaling, rate and initial state."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import SGDConfig, SGDState
from cgd._data.coefficients import choose_dtype
from cgd._data.dataset import Dataset
from cgd._data.schema import FeatureSchema
from cgd._data.transforms import AffineTransform
from cgd._losses import SQUARED_ERROR, ClassificationLoss, HuberLoss, Loss, PinballLoss, TweedieLoss
from cgd._models.linear import GradientDescentModel
from cgd._models.task import Task
from cgd._penalties import PenaltyOptions
from cgd._reductions.moments import Moments, extend_moments
from cgd._solvers import step_size
from cgd._solvers.reservoir import Reservoir
from cgd._solvers.sgd import SGDSolver
from cgd._training.context import FitContext
from cgd._training.loss_calibration import calibrate_loss
from cgd._types import Array

RATE_DECAY_STEPS = 2000  # for each column, before a stream's rate begins to fall
STREAM_VARIANCE_MULTIPLIER = 4  # a stream has no later epochs in which to lower its rate
MEDIAN_SAMPLE_SIZE = 256
ORDERED_AVERAGING_FRACTION = 0.02  # of an ordered stream's rows, over which iterates are averaged

type LinearContext = FitContext[GradientDescentModel]


class LinearOptions(NamedTuple):
    task: Task
    fit_intercept: bool
    penalty: PenaltyOptions
    average: bool | None  # None for "auto"

    @property
    def l2(self) -> float:
        """The penalty's strength, or 1 if it is automatic, and so depends on the rows."""
        return 1.0 if self.penalty.l2 is None else self.penalty.l2

    @property
    def is_plain_least_squares(self) -> bool:
        is_uniform = self.penalty.l2 is not None and not self.penalty.needs_scales
        return self.task.loss is SQUARED_ERROR and is_uniform


class SGDRun(NamedTuple):
    solver: SGDSolver
    moments: Moments | None
    task: Task
    create_model: Callable[[], GradientDescentModel]


def set_references(coefficients: Array, schema: FeatureSchema, linear: LinearOptions) -> Array:
    """Without a penalty, change `coefficients` in place so that first levels are 0."""
    if schema.encoding and not linear.l2:
        schema.encoding.normalize_effects(coefficients, linear.fit_intercept, is_penalized=False)
    return coefficients


def penalizes_stored_elements(dataset: Dataset, batch_size: int, momentum: float) -> bool:
    """Return whether automatic steps use SGDConfig.column_density."""
    is_minibatch = batch_size < dataset.row_count or batch_size == 1
    return dataset.X.is_sparse and is_minibatch and not momentum


def prepare_sgd(
    context: LinearContext, linear: LinearOptions, reservoir: Reservoir, extra_norm: float = 0.0
) -> SGDRun:
    """`extra_norm` is the mean ‖x‖² of the scaled columns that `context.dataset` omits."""
    backend, chunk, history = context.backend, context.dataset, context.history
    options, previous, moments = context.options, context.previous_model, None
    dataset = reservoir.draw_replay(chunk.row_count) if reservoir.is_ordered else chunk
    batch_size = min(options.batch_size or 1, history.max_chunk_row_count)
    rate = options.learning_rate
    config = SGDConfig(batch_size, options.sampling, linear.fit_intercept)
    config.momentum = options.momentum or 0.0
    linear.task.loss.check_targets(chunk.targets)
    if rate is None or linear.penalty.needs_scales:
        is_resumed = previous and context.is_partial_fit
        moments = extend_moments(
            previous.moments if previous and is_resumed else None, backend, chunk
        )
    row_count = history.row_count if context.is_partial_fit else chunk.count_weighted_rows()
    statistics = (
        moments.get_statistics(chunk.column_count - context.schema.level_count) if moments else None
    )
    task = linear.task
    penalty = linear.penalty.resolve(row_count, statistics, context.schema.level_count)
    if rate is None:
        assert moments is not None
        task, penalty, curvature = calibrate_loss(context, task, penalty, moments)
        _configure_scaling(context, config, dataset, moments, penalty.column_strengths / curvature)
        # Rows of large weight dominate the objective, so their steps must not be the clamped ones.
        multiplier = history.design_effect * STREAM_VARIANCE_MULTIPLIER**context.is_partial_fit
        squared_norm = step_size.compute_mean_squared_norm(moments, config.transform) + extra_norm
        rate = step_size.choose_learning_rate(backend, dataset, config, squared_norm, multiplier)
        rate /= curvature
        if config.penalty is not None:
            config.penalty *= curvature
    elif penalty.l2:
        config.penalty = np.full(chunk.column_count, penalty.column_strengths)
    config.loss = task.loss
    averages = config.clamps_step_size if linear.average is None else linear.average
    state = _initialize_state(
        context, config, moments if config.clamps_step_size else None, averages
    )
    if reservoir.is_ordered and state.iterate_sum is not None:
        # The optimum of the rows seen moves, so early iterates must leave the average.
        decay = math.exp(-chunk.row_count / (ORDERED_AVERAGING_FRACTION * history.row_count))
        state.iterate_sum *= decay
        state.iterate_weight_sum *= decay
    if config.clamps_step_size and context.uses_rate_decay:
        step_count = state.step_count + dataset.row_count / batch_size / 2
        rate *= 1 / math.sqrt(
            1 + step_count / (RATE_DECAY_STEPS * (context.schema.column_count + 1))
        )
    gradient_scale = history.compute_gradient_scale(batch_size)
    solver = SGDSolver(backend, dataset, config, state, penalty, rate, gradient_scale)
    solver.is_monotone &= not context.is_partial_fit  # a chunk's optimum is not the stream's

    def create_model() -> GradientDescentModel:
        transform = config.transform
        coefficients = transform.unscale_coefficients(solver.get_parameters())
        set_references(coefficients, context.schema, linear)
        return GradientDescentModel(
            context.schema,
            coefficients,
            history.copy(),
            moments,
            state,
            transform,
            None,
            reservoir,
            task,
        )

    return SGDRun(solver, moments, task, create_model)


def _configure_scaling(
    context: LinearContext, config: SGDConfig, dataset: Dataset, moments: Moments, l2: Array | float
) -> None:
    typical_square = 0.0
    if context.is_partial_fit and dataset.X.is_sparse and dataset.X.stored_count:
        values = dataset.X.get_stored_values()
        magnitudes = np.sort(np.abs(values[:: 1 + len(values) // MEDIAN_SAMPLE_SIZE]))
        typical_square = min(float(magnitudes[len(magnitudes) // 2]), 1e150) ** 2
    transform = step_size.choose_transform(
        moments, dataset.column_count, config.fit_intercept, l2, typical_square
    )
    if context.previous_model and context.previous_model.transform.is_close_to(transform):
        transform = context.previous_model.transform
    config.transform, config.clamps_step_size = transform, True
    if (l2 if isinstance(l2, float) else l2.any()) and transform.scale is not None:
        config.penalty = l2 * transform.scale**2
        if penalizes_stored_elements(dataset, context.options.batch_size or 1, config.momentum):
            density = moments.get_column_density()
            config.column_density = np.where((transform.shift != 0) | (density == 0), 1.0, density)


def _initialize_state(
    context: LinearContext, config: SGDConfig, moments: Moments | None, averages: bool
) -> SGDState:
    """Return new arrays, so that a call that fails leaves the previous model valid."""
    previous, dataset = context.previous_model, context.dataset
    if previous is None:
        state = SGDState(np.zeros((dataset.output_count, dataset.column_count + 1)))
        if moments and config.fit_intercept:
            state.coefficients[:, -1] = _estimate_intercept(config.loss, dataset, moments)
    else:
        state = previous.state or _create_state_at_optimum(previous, context, config)
        is_scaled = config.clamps_step_size or previous.transform.scale is not None
        if is_scaled and config.transform is not previous.transform:
            limits = None
            if moments and context.is_partial_fit:
                limits = _limit_coefficients(moments, config.transform, config.loss)
            state = _rescale_state(state, previous.transform, config.transform, limits)
    dtype = np.float64 if averages or config.clamps_step_size else choose_dtype(dataset.X)

    def copy_array(array: Array | None) -> Array:
        array = np.zeros(state.coefficients.shape, dtype) if array is None else array.astype(dtype)
        if not config.fit_intercept:
            array[:, -1] = 0
        return array

    return SGDState(
        copy_array(state.coefficients),
        copy_array(state.velocity) if config.momentum else None,
        copy_array(state.iterate_sum) if averages else None,
        state.step_count,
        state.iterate_weight_sum * (averages and state.iterate_sum is not None),
    )


def _estimate_intercept(loss: Loss, dataset: Dataset, moments: Moments) -> Array:
    means, n = moments.mean[dataset.column_count :], moments.row_count
    if isinstance(loss, ClassificationLoss):  # a chunk may lack a class
        return loss.apply_link((means * n + 0.5) / (n + 1))
    if isinstance(loss, HuberLoss | PinballLoss):
        return loss.locate_targets(dataset.targets, dataset.sample_weight)
    return loss.apply_link(means if loss is SQUARED_ERROR or means.all() else means + 1 / n)


def _create_state_at_optimum(
    model: GradientDescentModel, context: LinearContext, config: SGDConfig
) -> SGDState:
    """Count an exact solution as the average of one step for each batch of its rows."""
    row_count, coefficients = model.history.row_count, model.get_fitted_coefficients()
    step_count = row_count / min(context.options.batch_size or 1, row_count)
    weight_sum = step_count**4 / 4 if config.clamps_step_size else step_count
    return SGDState(coefficients, None, coefficients * weight_sum, step_count, weight_sum)


def _limit_coefficients(moments: Moments, transform: AffineTransform, loss: Loss) -> Array:
    """Return the coefficients at which a typical stored value adds the targets' deviation."""
    assert transform.scale is not None
    d = len(transform.scale)
    deviation = np.sqrt(moments.variance[d:, None])
    if isinstance(loss, TweedieLoss | ClassificationLoss):
        deviation = np.ones(deviation.shape)  # on the scale of the link
    if moments.column_density is None:
        return deviation
    variance = np.maximum(moments.variance[:d] * transform.scale**2, 1e-300)
    return deviation * np.sqrt(moments.column_density / variance)


def _rescale_state(
    state: SGDState, source: AffineTransform, target: AffineTransform, limits: Array | None
) -> SGDState:
    """Keep the function, but stop coefficients from more than doubling beyond `limits`.

    A column that had hardly varied can have a huge coefficient, which was fitted to noise.
    """

    def convert_coefficients(coefficients: Array) -> Array:
        if limits is not None and source.scale is not None and target.scale is not None:
            growth = np.ones(len(source.scale))
            np.divide(source.scale, target.scale, out=growth, where=target.scale > 0)
            magnitudes, coefficients = np.abs(coefficients[:, :-1]), coefficients.copy()
            allowed, grown = np.maximum(2 * magnitudes, limits), magnitudes * growth
            ratios = np.divide(allowed, grown, out=np.ones(grown.shape), where=grown > allowed)
            coefficients[:, :-1] *= ratios
        return target.convert_coefficients(coefficients, source)

    iterate_sum, weight_sum = state.iterate_sum, state.iterate_weight_sum
    if iterate_sum is not None:
        iterate_sum = convert_coefficients(iterate_sum / (weight_sum or 1)) * weight_sum
    coefficients = convert_coefficients(state.coefficients)
    return SGDState(coefficients, None, iterate_sum, state.step_count, weight_sum)
