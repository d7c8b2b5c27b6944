"""Iterative models with columns for the levels that a stream's new chunk adds."""

from dataclasses import dataclass, replace

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import MLPState, SGDState
from cgd._data.dataset import Dataset
from cgd._data.matrix import create_sparse_matrix
from cgd._data.schema import FeatureSchema
from cgd._data.transforms import AffineTransform
from cgd._models.linear import GradientDescentModel
from cgd._models.mlp import MLPModel
from cgd._reductions.moments import Moments
from cgd._solvers.reservoir import Block, Reservoir
from cgd._types import Array


@dataclass(frozen=True)
class ColumnMap:
    """A new column was zero in all earlier rows, and its coefficients start at zero."""

    indices: Array  # the new index of each column
    column_count: int

    def expand[A: (Array, Array | None)](self, values: A) -> A:
        """Entries of the last axis after the columns, such as an intercept, stay last."""
        if values is None:
            return values
        d = len(self.indices)
        result = np.zeros(
            (*values.shape[:-1], values.shape[-1] - d + self.column_count), values.dtype
        )
        result[..., self.indices] = values[..., :d]
        result[..., self.column_count :] = values[..., d:]
        return result

    def expand_moments(self, moments: Moments | None) -> Moments | None:
        if moments is None:
            return None
        density = self.expand(np.broadcast_to(moments.get_column_density(), len(self.indices)))
        mean, variance = self.expand(moments.mean), self.expand(moments.variance)
        return replace(
            moments,
            mean=mean,
            variance=variance,
            minimum=None,
            maximum=None,
            column_density=density,
            nonzero_fraction=self.expand(moments.nonzero_fraction),
        )

    def expand_transform(self, transform: AffineTransform) -> AffineTransform:
        return AffineTransform(self.expand(transform.shift), self.expand(transform.scale))

    def expand_reservoir(self, reservoir: Reservoir) -> Reservoir:
        def expand_rows(dataset: Dataset) -> Dataset:
            rows, columns, values = dataset.X.get_coordinates()
            shape = dataset.row_count, self.column_count
            return dataset._replace(
                X=create_sparse_matrix(rows, self.indices[columns], values, shape)
            )

        tested, untested = (
            tuple(Block(expand_rows(dataset), multiplicity) for dataset, multiplicity in blocks)
            for blocks in (reservoir.tested, reservoir.untested)
        )
        return reservoir._replace(tested=tested, untested=untested)


def reindex_model[M: (GradientDescentModel, MLPModel)](model: M, schema: FeatureSchema) -> M:
    source, target = model.schema.encoding, schema.encoding
    if target is None or not target.level_count:
        return model
    p, levels = target.numeric_count, target.map_levels(source) if source else np.zeros(0, np.intp)
    if len(levels) == target.level_count and np.array_equal(levels, np.arange(len(levels))):
        return model
    columns = ColumnMap(np.append(np.arange(p), p + levels), p + target.level_count)
    moments = columns.expand_moments(model.moments)
    reservoir = columns.expand_reservoir(model.reservoir)
    if isinstance(model, MLPModel):
        layout = MLPLayout((columns.column_count, *model.layout.sizes[1:]), model.layout.activation)
        arrays = []
        for parameters in model.state.parameters, model.state.velocity, model.state.second_moment:
            if parameters is not None:
                first, *rest = model.layout.split_layers(parameters)
                parameters = layout.join_layers(
                    [columns.expand(first.T).T, *rest], parameters.dtype
                )
            arrays.append(parameters)
        state = MLPState(*arrays, model.state.step_count)  # type: ignore[call-arg,arg-type]
        scaler = model.scaler._replace(inputs=columns.expand_transform(model.scaler.inputs))
        return model._replace(
            schema=schema,
            layout=layout,
            state=state,
            scaler=scaler,
            moments=moments,
            reservoir=reservoir,
        )
    steps = model.state and SGDState(
        columns.expand(model.state.coefficients),
        columns.expand(model.state.velocity),
        columns.expand(model.state.iterate_sum),
        model.state.step_count,
        model.state.iterate_weight_sum,
    )
    coefficients = columns.expand(model.coefficients)
    transform = columns.expand_transform(model.transform)
    exact = model.exact and model.exact.reindex_levels(schema)
    return GradientDescentModel(
        schema, coefficients, model.history, moments, steps, transform, exact, reservoir, model.task
    )
