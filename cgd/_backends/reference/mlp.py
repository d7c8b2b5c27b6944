"""a = σ(a W + b), layer by layer, and backpropagation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import MLPOptimizerConfig, MLPState
from cgd._backends.reference.sampling import sample_batches
from cgd._data.dataset import Dataset
from cgd._data.transforms import AffineTransform
from cgd._losses import Loss, sigmoid
from cgd._types import Array

# σ(z), and σ'(z) in terms of a = σ(z).
ACTIVATIONS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "identity": (lambda z: z, np.ones_like),
    "relu": (lambda z: np.maximum(z, 0), lambda a: a > 0),
    "sigmoid": (sigmoid, lambda a: a * (1 - a)),
    "tanh": (np.tanh, lambda a: 1 - a * a),
}


def propagate_forward(layout: MLPLayout, parameters: Array, X: Any) -> tuple[list[Any], Array]:
    """Return the inputs of every layer, and the last layer's sums z."""
    a = [X]
    for layer in layout.split_layers(parameters):
        z = a[-1] @ layer[:-1] + layer[-1]
        a.append(ACTIVATIONS[layout.activation][0](z))
    return a[:-1], z


def backpropagate(
    layout: MLPLayout, loss: Loss, parameters: Array, X: Any, y: Array, s: Array, l2: float
) -> tuple[float, Array]:
    """Return Σ s C over a batch, and the gradient of Σ s (C + l2/2 ‖W‖²)."""
    a, z = propagate_forward(layout, parameters, X)
    losses, negative_gradient = loss.compute_derivatives(z, y)
    delta, gradient = -s[:, None] * negative_gradient, np.zeros(layout.size)
    layers, gradients = layout.split_layers(parameters), layout.split_layers(gradient)
    for i in reversed(range(len(layers))):
        gradients[i][:-1] = a[i].T @ delta + s.sum() * l2 * layers[i][:-1]
        gradients[i][-1] = delta.sum(axis=0)
        if i:
            delta = delta @ layers[i][:-1].T * ACTIVATIONS[layout.activation][1](a[i])
    return s @ losses.sum(axis=1), gradient


def update_parameters(state: MLPState, gradient: Array, rate: float, momentum: float) -> None:
    state.step_count += 1
    step = -rate * gradient
    if state.second_moment is not None and state.velocity is not None:  # Adam
        state.velocity[:] = momentum * state.velocity - (1 - momentum) * gradient
        state.second_moment[:] = 0.999 * state.second_moment + 0.001 * gradient**2
        mean = state.velocity / (1 - momentum**state.step_count)
        step = rate * mean / (np.sqrt(state.second_moment / (1 - 0.999**state.step_count)) + 1e-8)
    elif state.velocity is not None:
        state.velocity[:] = step = step + momentum * state.velocity
    state.parameters += step


@dataclass
class ReferenceBackpropagation:
    dataset: Dataset
    layout: MLPLayout
    config: MLPOptimizerConfig
    state: MLPState

    def __post_init__(self) -> None:
        self.last_update_steps = np.full(self.dataset.column_count, self.state.step_count)

    def take_lazy_step(self, X: Any, gradient: Array, penalty: float, rate: float) -> None:
        """Restore the first-layer rows whose inputs are zero in `X`, after an ordinary step."""
        state, is_stored = self.state, abs(X).sum(axis=0) > 0
        arrays = state.parameters, state.velocity, state.second_moment, gradient
        *layers, first_gradient = (
            self.layout.split_layers(a)[0][:-1] for a in arrays if a is not None
        )
        skipped_steps = state.step_count - self.last_update_steps
        first_gradient += penalty * skipped_steps[:, None] * layers[0]
        previous = [layer[~is_stored] for layer in layers]
        update_parameters(state, gradient, rate, self.config.momentum)
        for layer, rows in zip(layers, previous, strict=True):
            layer[~is_stored] = rows
        self.last_update_steps[is_stored] = state.step_count

    @np.errstate(all="ignore")
    def run_epoch(self, key: int, rate: float, gradient_scale: float, l2: float) -> float:
        dataset, config, state = self.dataset, self.config, self.state
        X, s = dataset.X.shift_and_scale(*config.transform), dataset.get_weights()
        total = (X * 0).sum()  # an activation would hide an infinite input
        weight = 0.0
        for B in sample_batches(dataset.row_count, config.batch_size, config.sampling, key):
            loss, gradient = backpropagate(
                self.layout, config.loss, state.parameters, X[B], dataset.targets[B], s[B], l2
            )
            if config.is_lazy:
                penalty = gradient_scale * s[B].sum() * l2
                self.take_lazy_step(X[B], gradient_scale * gradient, penalty, rate)
            else:
                update_parameters(state, gradient_scale * gradient, rate, config.momentum)
            total, weight = total + loss, weight + s[B].sum()
        return float(total / (weight or 1))


def create_mlp_kernel(
    dataset: Dataset, layout: MLPLayout, config: MLPOptimizerConfig, state: MLPState
) -> ReferenceBackpropagation:
    return ReferenceBackpropagation(dataset, layout, config, state)


@np.errstate(all="ignore")
def run_forward_pass(
    dataset: Dataset, layout: MLPLayout, loss: Loss, parameters: Array, transform: AffineTransform
) -> tuple[Array | None, float]:
    X = dataset.X.shift_and_scale(*transform)
    z, nonfinite_flag = propagate_forward(layout, parameters, X)[1], float((X * 0).sum())
    if dataset.y is None:
        mean = loss.apply_inverse_link(z).astype(parameters.dtype)
        return mean, nonfinite_flag + float((z.astype(parameters.dtype) * 0).sum())
    losses = loss.compute_derivatives(z, dataset.y)[0].sum(axis=1)
    return None, nonfinite_flag + float(dataset.get_weights() @ losses)
