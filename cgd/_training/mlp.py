"""Training of a network, with its automatic validation split, batch size and rate."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import MLPOptimizerConfig
from cgd._data.dataset import Dataset
from cgd._exceptions import DivergenceError
from cgd._models.mlp import MLPModel
from cgd._models.scaler import MLPScaler
from cgd._models.task import Task
from cgd._reductions.moments import Moments
from cgd._solvers.averaged_backpropagation import (
    MIN_REGULARIZED_COLUMN_COUNT,
    AveragedBackpropagationSolver,
)
from cgd._solvers.backpropagation import BackpropagationSolver, estimate_mean_squared_norm
from cgd._solvers.iteration import SolverStatus
from cgd._solvers.mlp_rows import LocalRows, Rows
from cgd._solvers.partitioned_rows import PartitionedAveragedSolver
from cgd._solvers.reservoir import EMPTY_RESERVOIR, FIT_CAPACITY, Reservoir
from cgd._training import mlp_initialization as initialization
from cgd._training.context import TrainingOptions
from cgd._training.mlp_initialization import MLPContext
from cgd._types import Array, Data

RATE_BACKOFFS = 1, 1e-1, 1e-2, 1e-4, 1e-8  # factors on the automatic rate
MIN_STALL_STEPS = 250  # the epochs of a small dataset are too short to show progress
FULL_STEP_RATE, FULL_STEP_WEIGHT, FULL_STALL_STEPS = 0.03, 20, 40  # for steps on all partitions
RATE_DECAY_STEPS = 2000  # before a stream's automatic rate begins to fall
MAX_AVERAGED_ADAM_RATE = 0.006
MIN_SPLIT_ROW_COUNT = 100  # of positive weight, for early_stopping="auto"
MIN_VALIDATION_ROW_COUNT = 300  # for which it raises the fraction, up to MAX_VALIDATION_FRACTION
MAX_VALIDATION_FRACTION = 0.2


class MLPOptions(NamedTuple):
    task: Task
    layout: MLPLayout
    is_adam: bool
    l2: float | None  # None for "auto"
    standardize: bool
    initial_layers: tuple[Data, Data] | None  # initial_coefs and initial_intercepts


class TrainingSetup(NamedTuple):
    """The result of reading the rows."""

    dtype: np.dtype
    moments: Moments | None
    scaler: MLPScaler
    # From the configuration to the training rows, any validation rows, and all rows.
    split_rows: Callable[[MLPOptimizerConfig], tuple[Rows, Rows | None, Rows]]
    epoch_row_count: int  # that one worker takes consecutive steps on; 0 for one step on all rows
    outlier_fraction: float = 0.0
    reservoir: Reservoir = EMPTY_RESERVOIR


def fit_mlp(
    context: MLPContext,
    options: MLPOptions,
    prepare: Callable[[MLPContext, MLPOptions], TrainingSetup],
) -> str | None:
    """Return advice if training did not converge. An automatic rate that diverges is lowered."""
    if previous := context.previous_model:
        _check_same_architecture(previous, options)
    context.dataset = context.dataset.to_rows()
    options.task.loss.check_targets(context.dataset.targets)
    for backoff in RATE_BACKOFFS:
        attempt = replace(context, history=context.history.copy())
        try:
            return _train(attempt, options, prepare(attempt, options), backoff)
        except DivergenceError:
            if context.options.learning_rate is not None or backoff == RATE_BACKOFFS[-1]:
                raise
    return None


def _check_same_architecture(model: MLPModel, options: MLPOptions) -> None:
    for name, fitted, requested in (
        ("hidden_layer_sizes", model.layout.sizes[1:-1], options.layout.sizes[1:-1]),
        ("activation", model.layout.activation, options.layout.activation),
        ("loss", model.task.loss.name, options.task.loss.name),
    ):
        if fitted != requested:
            raise ValueError(
                f"{name}={requested!r} differs from the fitted value {fitted!r}, and cannot change "
                "under partial_fit or warm_start=True. Call fit with warm_start=False."
            )


def choose_dtype(context: MLPContext) -> np.dtype:
    previous = context.previous_model
    dtype = previous.state.parameters.dtype if previous else np.float32
    return np.promote_types(context.dataset.X.dtype, dtype)


def prepare_local_rows(context: MLPContext, options: MLPOptions) -> TrainingSetup:
    task, dtype, is_partial_fit = options.task, choose_dtype(context), context.is_partial_fit
    is_rate_automatic, validation = context.options.learning_rate is None, None
    if not (is_rate_automatic or is_partial_fit):
        validation = _split_rows(context, task)  # so that the scaler sees only the training rows
    moments, scaler, outliers = initialization.choose_scaler(
        context, options.standardize, task, dtype
    )
    all_rows = context.dataset = outliers.reduce_weights(context.dataset, task.classes is None)
    reservoir = EMPTY_RESERVOIR
    if is_rate_automatic and is_partial_fit:
        reservoir = context.extend_reservoir()
    elif is_rate_automatic:
        validation = _split_rows(context, task)
        reservoir = reservoir.add_chunk(all_rows, None, FIT_CAPACITY)
    context.record_rows()
    if reservoir.is_ordered:
        context.dataset = reservoir.draw_replay(all_rows.row_count)

    def split_rows(config: MLPOptimizerConfig) -> tuple[Rows, Rows | None, Rows]:
        def wrap_rows(dataset: Dataset) -> Rows:
            dataset = dataset.with_targets(scaler.scale_targets(dataset.targets, dtype))
            return LocalRows(context.backend, dataset, options.layout, config)

        rows = wrap_rows(context.dataset)
        return (
            (rows, wrap_rows(validation), wrap_rows(all_rows)) if validation else (rows, None, rows)
        )

    stream = context.history.max_chunk_row_count, outliers.stream_fraction, reservoir
    return TrainingSetup(dtype, moments, scaler, split_rows, *stream)


def _configure_steps(
    context: MLPContext, options: MLPOptions, setup: TrainingSetup
) -> MLPOptimizerConfig:
    training, X, row_count = context.options, context.dataset.X, setup.epoch_row_count
    is_rate_automatic, momentum = training.learning_rate is None, training.momentum
    momentum = 0.9 * (options.is_adam or is_rate_automatic) if momentum is None else momentum
    batch_size = min(training.batch_size or min(200, max(16, row_count // 16)), row_count)
    config = MLPOptimizerConfig(
        batch_size or context.history.row_count,
        training.sampling,
        momentum,
        setup.scaler.inputs,
        options.task.loss,
    )
    if is_rate_automatic and X.is_sparse and (options.is_adam or momentum) and batch_size:
        counts = X if X.row_count else setup.moments or X
        config.is_lazy = batch_size * counts.stored_count < counts.row_count * X.column_count
    return config


def _train(
    context: MLPContext, options: MLPOptions, setup: TrainingSetup, rate_backoff: float
) -> str | None:
    task, layout, previous = options.task, options.layout, context.previous_model
    training, history, is_partial_fit = context.options, context.history, context.is_partial_fit
    (dtype, moments, scaler), reservoir = setup[:3], setup.reservoir
    is_rate_automatic = training.learning_rate is None
    config = _configure_steps(context, options, setup)
    parameters = initialization.initialize_parameters(
        context, layout, scaler, moments, reservoir.is_ordered, dtype
    )
    if options.initial_layers:
        parameters = initialization.assign_layers(
            layout, scaler, context.schema.encoding, parameters, *options.initial_layers
        )
    resumes_optimizer = rate_backoff == 1 and not options.initial_layers
    state = previous.state if previous and resumes_optimizer else None
    state = initialization.initialize_optimizer(
        layout, parameters, state, options.is_adam, config.momentum
    )
    rows, validation, all_rows = setup.split_rows(config)
    is_averaged, l2 = validation is not None and training.early_stopping is None, options.l2
    if l2 is None and (is_partial_fit or not is_rate_automatic or scaler.inputs.scale is None):
        l2 = 0.0  # the automatic penalty needs all rows, and inputs of unit scale
    rate = training.learning_rate or _choose_rate(context, options, config, setup, is_averaged)
    if is_rate_automatic and context.uses_rate_decay:
        rate /= math.sqrt(1 + state.step_count / RATE_DECAY_STEPS)
    is_local = isinstance(rows, LocalRows)
    averaged_type = AveragedBackpropagationSolver if is_local else PartitionedAveragedSolver
    solver_type = averaged_type if is_averaged else BackpropagationSolver
    rate, run = rate * rate_backoff, None
    solver = solver_type(context.backend, rows, layout, config, state, history, rate, l2)
    if not setup.epoch_row_count:
        solver.step_weight = FULL_STEP_WEIGHT
    # Averaged steps have less noise, and so leave a plateau later.
    stall_row_count = context.dataset.row_count or setup.epoch_row_count / 2
    iteration = context.create_iteration_config(
        MIN_STALL_STEPS * config.batch_size / stall_row_count
        if stall_row_count
        else FULL_STALL_STEPS
    )
    if validation:
        iteration.compute_validation_loss = functools.partial(
            solver.compute_validation_loss, validation
        )
        if isinstance(solver, AveragedBackpropagationSolver):
            solver.initialize_parameters(is_random=not (previous or options.initial_layers))
            run = functools.partial(solver.run_phases, validation, all_rows)
            if training.schedule == "auto":
                iteration.schedule = "constant"  # the average replaces the decay of the rate

    def create_model() -> MLPModel:
        snapshot = replace(state, parameters=solver.get_parameters())
        stream = history.copy(), setup.outlier_fraction, reservoir
        return MLPModel(context.schema, task, layout, snapshot, scaler, moments, *stream)

    status = context.run_training(solver, iteration, create_model, run)
    if status is SolverStatus.MAX_ITERATIONS and not setup.epoch_row_count:
        return (
            "the partitions are small or unlike, so each epoch is one step on all rows. Shuffle "
            "the rows into partitions of 1,000 or more, use learning_rate='auto' or raise max_iter."
        )
    if status is SolverStatus.MAX_ITERATIONS:
        return None if iteration.tol is None else "raise max_iter, or tol if this is close enough."
    if status is SolverStatus.CANCELLED or history.has_converged:
        return None
    return (
        "it predicts no better than a constant. Try more hidden units, another learning_rate or "
        "less l2; or the columns may say nothing about y."
    )


def choose_validation_fraction(options: TrainingOptions, row_count: int) -> float:
    """Return 0 if `early_stopping` holds out no rows."""
    if options.early_stopping is not None:
        return options.validation_fraction * options.early_stopping
    if options.learning_rate is not None or options.tol is None or row_count < MIN_SPLIT_ROW_COUNT:
        return 0.0
    fraction = min(MAX_VALIDATION_FRACTION, MIN_VALIDATION_ROW_COUNT / row_count)
    return max(options.validation_fraction, fraction)


def _split_rows(context: MLPContext, task: Task) -> Dataset | None:
    """Return the validation rows that `early_stopping` asks for, stratified by class."""
    options, dataset, strata = context.options, context.dataset, None
    row_count = eligible_count = dataset.count_weighted_rows()
    if not (fraction := choose_validation_fraction(options, row_count)):
        return None
    if task.classes is not None:
        class_numbers = np.arange(1, dataset.output_count + 1, dtype=np.float32)
        strata = np.einsum("ik,k", dataset.targets, class_numbers)
    if options.early_stopping:
        return context.split_validation_rows(fraction, strata)
    if strata is not None and not task.is_multilabel:
        # A class that is too rare for one validation row keeps all its rows for training.
        labels, is_weighted = strata.astype(np.intp), dataset.get_weights() > 0
        strata[np.bincount(labels, is_weighted)[labels] * fraction < 1] = -1
        eligible_count = int(np.count_nonzero(is_weighted & (strata >= 0)))
    if eligible_count < max(MIN_SPLIT_ROW_COUNT, row_count / 2):
        return None
    return context.split_validation_rows(fraction, strata)


def _choose_rate(
    context: MLPContext,
    options: MLPOptions,
    config: MLPOptimizerConfig,
    setup: TrainingSetup,
    is_averaged: bool,
) -> float:
    """Wide layers sum many changes, and small batches are noisy, so both lower the rate."""
    sizes, d, scale = options.layout.sizes, options.layout.sizes[0], config.transform.scale
    moments = setup.moments
    if options.is_adam and not setup.epoch_row_count:  # the gradient of all rows has no noise
        return min(
            FULL_STEP_RATE, 0.3 / math.sqrt(max(sizes[:-1])), 3 / max(sizes[1:-1], default=1)
        )
    if options.is_adam:
        # Adam moves every weight equally far, and a hidden layer's outputs tend to share a sign.
        rate = min(0.01, 0.1 / math.sqrt(max(sizes[:-1])), 1 / max(sizes[1:-1], default=1))
        rate *= min(1, math.sqrt(config.batch_size / 16))
        is_limited = is_averaged and d >= MIN_REGULARIZED_COLUMN_COUNT
        return min(rate, MAX_AVERAGED_ADAM_RATE) if is_limited else rate
    # Plain steps also grow with the inputs, and with a batch's heaviest and farthest row.
    variance = 32 * context.history.design_effect
    if scale is None and context.dataset.row_count:
        variance *= max(1, estimate_mean_squared_norm(context.dataset, config.transform) / d)
    elif (
        scale is not None
        and moments
        and moments.minimum is not None
        and moments.maximum is not None
    ):
        radii: Array = np.maximum(moments.maximum - moments.mean, moments.mean - moments.minimum)
        variance = max(variance, float(np.max(radii[:d] * scale)) ** 2 / 16)
    rate = min(0.3, 3 / math.sqrt(max(sizes[:-1]))) * min(1, config.batch_size / variance)
    return (1 - config.momentum) * rate
