"""The forward pass and mini-batch backpropagation of a multilayer perceptron."""

include "mlp/activations.pxi"
include "mlp/optimizers.pxi"
include "mlp/layers.pxi"
include "mlp/prediction.pxi"
include "mlp/backpropagation.pxi"
include "mlp/weight_updates.pxi"
include "mlp/epoch.pxi"
