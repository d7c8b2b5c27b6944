"""SGD on only the columns that a small chunk of a wide sparse stream stores or centers.

Automatic scaling makes dozens of passes over the columns, which would cost more than the steps.
"""

import math
from dataclasses import replace

import numpy as np

from cgd._models.linear import GradientDescentModel
from cgd._models.sparse_stream import ColumnState, ColumnStore, SparseStreamModel
from cgd._solvers.reservoir import Reservoir
from cgd._training.sgd import (
    LinearContext,
    LinearOptions,
    SGDRun,
    penalizes_stored_elements,
    prepare_sgd,
)

MIN_COLUMNS = 1 << 13


def _can_use_subset(context: LinearContext, l2: float) -> bool:
    dataset, X, options = context.dataset, context.dataset.X, context.options
    if not X.is_sparse or X.column_count < max(MIN_COLUMNS, 2 * X.stored_count):
        return False
    if options.learning_rate or options.momentum or context.schema.encoding:
        return False
    if l2 and not penalizes_stored_elements(dataset, options.batch_size or 1, 0):
        return False
    # Values that may raise an error need all columns, so that it names the right one.
    magnitudes = np.abs(X.get_stored_values(), dtype=np.float64)
    minimum, maximum = magnitudes[magnitudes > 0].min(initial=1), magnitudes.max(initial=1)
    return bool(minimum > 1e-100 and maximum < math.inf)


def _get_store(model: GradientDescentModel, linear: LinearOptions) -> ColumnStore | None:
    """Return None unless the model was trained by the same automatic steps on sparse data."""
    if isinstance(model, SparseStreamModel) and model.version == model.store.version:
        store, state = model.store, model.store.latest.state
    elif model.state is None or model.moments is None or model.transform.scale is None:
        return None
    elif len(model.moments.get_column_density()) == model.schema.column_count:
        store, state = None, model.state
    else:
        return None
    if (state.iterate_sum is None) != (linear.average is False):
        return None
    assert store or model.moments
    return store or ColumnStore(ColumnState(model.moments, state, model.transform))  # type: ignore[arg-type]


def prepare_subset_sgd(
    context: LinearContext, linear: LinearOptions, reservoir: Reservoir
) -> SGDRun | None:
    """Return None where all columns are needed. The others keep their scale."""
    previous, chunk = context.previous_model, context.dataset
    if previous is None or reservoir.is_ordered or not _can_use_subset(context, linear.l2):
        return None
    if (store := _get_store(previous, linear)) is None:
        return None
    if context.callback:
        previous.get_fitted_coefficients()  # so that it stays valid if the callback raises
    columns, subset = store.compress_columns(chunk)
    moments, state, transform = store.gather(columns)
    model = GradientDescentModel(
        context.schema,
        state.coefficients,
        previous.history,
        moments,
        state,
        transform,
        task=previous.task,
    )
    l2 = linear.penalty.l2 or 0.0  # an automatic penalty is small
    norm = store.estimate_omitted_norm(columns, moments, chunk.total_weight, l2)
    run = prepare_sgd(
        replace(context, dataset=subset, previous_model=model), linear, reservoir, norm
    )

    def create_model() -> GradientDescentModel:
        assert run.moments is not None
        subset = ColumnState(run.moments, run.solver.state, run.solver.config.transform)
        version = store.scatter(columns, subset)
        return SparseStreamModel(
            context.schema, context.history.copy(), reservoir, store, version, run.task
        )

    return run._replace(create_model=create_model)
