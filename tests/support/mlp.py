"""The forward pass of an MLP in NumPy, as an oracle."""

import numpy as np
from scipy import special

ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0),
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "identity": lambda z: z,
}


def compute_raw_predictions(X, coefs, intercepts, activation="relu"):
    for W, b in zip(coefs[:-1], intercepts, strict=False):
        X = ACTIVATIONS[activation](X @ W + b)
    return X @ coefs[-1] + intercepts[-1]
