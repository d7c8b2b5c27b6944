"""A trained network."""

from typing import NamedTuple

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import Backend, MLPState
from cgd._data.coefficients import order_for_users
from cgd._data.columnar import ColumnarMatrix
from cgd._data.dataset import Dataset
from cgd._data.schema import FeatureSchema
from cgd._data.transforms import AffineTransform
from cgd._losses import SQUARED_ERROR, BinaryLogLoss, Loss, MultinomialLogLoss
from cgd._models.scaler import MLPScaler
from cgd._models.task import Task
from cgd._reductions.moments import Moments
from cgd._solvers.history import TrainingHistory
from cgd._solvers.reservoir import Reservoir
from cgd._types import Array


class MLPModel(NamedTuple):
    schema: FeatureSchema
    task: Task
    layout: MLPLayout
    state: MLPState
    scaler: MLPScaler
    moments: Moments | None  # None if nothing is scaled
    history: TrainingHistory
    outlier_fraction: float  # among the recent rows of a stream
    reservoir: Reservoir

    def _run_forward_pass(self, backend: Backend, dataset: Dataset, loss: Loss) -> Array:
        """Apply the inverse link of `loss`; under SQUARED_ERROR, return the last layer's sums."""
        if isinstance(dataset.X, ColumnarMatrix):
            return self._predict_in_blocks(backend, dataset, loss)
        parameters, layout = self.state.parameters, self.layout
        if parameters.itemsize < dataset.X.dtype.itemsize:
            parameters = layout.allocate_parameters(np.float64, parameters)
        means, nonfinite_flag = backend.run_forward_pass(
            dataset, layout, loss, parameters, self.scaler.inputs
        )
        if means is None or nonfinite_flag != 0:
            dataset.raise_nonfinite_error()
        return means

    def _predict_in_blocks(self, backend: Backend, dataset: Dataset, loss: Loss) -> Array:
        dataset.check_finite()  # so that an error counts rows from the start
        model = self if dataset.column_count == self.layout.sizes[0] else self._add_unknown_levels()
        blocks = (dataset.take_rows(rows).to_rows() for rows in dataset.X.iterate_blocks())
        return np.concatenate([model._run_forward_pass(backend, block, loss) for block in blocks])

    def _add_unknown_levels(self) -> MLPModel:
        """Add an input for each categorical column, with the mean of its levels' weights."""
        encoding, (shift, scale) = self.schema.encoding, self.scaler.inputs
        assert encoding is not None
        first, *rest = self.layout.split_layers(self.state.parameters)
        weights = first[:-1].T * (1 if scale is None else scale)
        means = encoding.average_levels(weights[:, encoding.numeric_count :]).T
        layout = MLPLayout(
            (len(first) - 1 + len(means), *self.layout.sizes[1:]), self.layout.activation
        )
        parameters = layout.join_layers(
            [np.vstack([first[:-1], means, first[-1:]]), *rest], first.dtype
        )
        pairs = (shift, 0), (scale, 1)
        inputs = AffineTransform(
            *(a if a is None else np.append(a, [v] * len(means)) for a, v in pairs)
        )
        return self._replace(
            layout=layout, state=MLPState(parameters), scaler=self.scaler._replace(inputs=inputs)
        )

    def predict(self, backend: Backend, dataset: Dataset) -> Array:
        """Return the mean of each output, in the units of the targets."""
        return self.scaler.unscale_outputs(self._run_forward_pass(backend, dataset, self.task.loss))

    def predict_probabilities(self, backend: Backend, dataset: Dataset) -> Array:
        loss, means = self.task.loss, self.predict(backend, dataset)
        if self.task.is_multilabel or isinstance(loss, MultinomialLogLoss):
            return means
        if isinstance(loss, BinaryLogLoss):
            return np.concatenate([1 - means, means], axis=1)
        means += np.finfo(means.dtype).tiny
        return means / means.sum(axis=1, keepdims=True)

    def predict_log_probabilities(self, backend: Backend, dataset: Dataset) -> Array:
        raw = self._run_forward_pass(backend, dataset, SQUARED_ERROR)
        return self.task.compute_log_probabilities(raw)

    def predict_labels(self, backend: Backend, dataset: Dataset) -> Array:
        return self.task.select_labels(self._run_forward_pass(backend, dataset, SQUARED_ERROR))

    def unscale_layers(self) -> list[Array]:
        """Return copies in raw units, each of shape (fan_in + 1, fan_out)."""
        layers = self.layout.split_layers(self.state.parameters)
        dtype = self.scaler.choose_output_dtype(self.state.parameters.dtype)
        first, *rest = MLPScaler().convert_layers(layers, self.scaler)
        first = order_for_users(first.T, self.schema.encoding).T
        return [layer.astype(dtype, order="C") for layer in (first, *rest)]
