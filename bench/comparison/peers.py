"""Baseline implementations in other libraries.

Each `create_` function transfers the data and compiles, then returns the function to time.
"""

import ctypes
import functools
import importlib
import itertools
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
lazy import jax
lazy import torch

from comparison.harness import MissingPeerError

RNG = np.random.default_rng(0)


@functools.cache
def import_optional(module_name):
    """Return the module, or report the failure once and return None."""
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # an incompatible version can raise any exception on import
        print(f"Skipping {module_name}: {error!r}", file=sys.stderr)
        return None
    if module_name == "jax":
        module.config.update("jax_enable_x64", True)
    return module


def sample_batch_indices(row_count, batch_size):
    """Return shuffled row indices of shape (row_count // batch_size, batch_size)."""
    indices = RNG.permutation(row_count)[: row_count // batch_size * batch_size]
    return indices.astype(np.int32).reshape(-1, batch_size)


def create_jax_epochs(update, initial_state, X, y, batch_size, epoch_count):
    """Each epoch is one compiled `lax.scan` of `update(state, X_batch, y_batch)`."""
    X, y = jax.numpy.asarray(X), jax.numpy.asarray(y)

    @jax.jit
    def run_epoch(state, X, y, batch_indices):
        def run_step(state, row_indices):
            return update(state, X[row_indices], y[row_indices]), None

        return jax.lax.scan(run_step, state, batch_indices)[0]

    def run_epochs():
        state = initial_state
        for _ in range(epoch_count):
            indices = sample_batch_indices(len(y), batch_size)
            state = run_epoch(state, X, y, indices[:, 0] if batch_size == 1 else indices)
        return jax.block_until_ready(state)

    run_epochs()
    return run_epochs


def update_linear_model(model, X, y, learning_rate):
    w, b = model
    r = y - X @ w - b
    if X.ndim == 1:
        return w + learning_rate * jax.numpy.multiply.outer(X, r), b + learning_rate * r
    return w + learning_rate / X.shape[0] * (r.T @ X).T, b + learning_rate * r.mean(axis=0)


def initialize_linear_model(X, y):
    return np.zeros((X.shape[1], *y.shape[1:]), X.dtype), np.zeros(y.shape[1:], X.dtype)


def create_jax_descent(X, y, learning_rate, batch_size, epoch_count):
    update = functools.partial(update_linear_model, learning_rate=learning_rate)
    return create_jax_epochs(update, initialize_linear_model(X, y), X, y, batch_size, epoch_count)


def create_numpy_descent(X, y, learning_rate, batch_size, epoch_count):
    def run_epochs():
        model = initialize_linear_model(X, y)
        for _ in range(epoch_count):
            if batch_size >= len(y):
                model = update_linear_model(model, X, y, learning_rate)
                continue
            for row_indices in sample_batch_indices(len(y), batch_size):
                model = update_linear_model(model, X[row_indices], y[row_indices], learning_rate)
        return model

    return run_epochs


@functools.cache
def compile_read_rows():
    if not shutil.which("cc"):
        raise MissingPeerError("random_reads.c requires the C compiler cc")
    source_path = Path(__file__).with_name("random_reads.c")
    with tempfile.TemporaryDirectory() as build_directory:
        library_path = f"{build_directory}/random_reads.so"
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", source_path, "-o", library_path], check=True
        )
        read_rows = ctypes.CDLL(library_path).read_rows
    pointers = [np.ctypeslib.ndpointer(dtype, flags="C") for dtype in (float, float, np.int32)]
    read_rows.argtypes = [*pointers, ctypes.c_int64, ctypes.c_int64]
    read_rows.restype = ctypes.c_double
    return read_rows


def create_random_reads(X, y, epoch_count):
    """Read each row and its target in a precomputed random order, with one thread per core."""
    read_rows, thread_count = compile_read_rows(), joblib.cpu_count()
    partitions = np.array_split(RNG.permutation(len(y)).astype(np.int32), thread_count)
    executor = ThreadPoolExecutor(thread_count)

    def read_partition(row_indices):
        return read_rows(X, y, row_indices, len(row_indices), X.shape[1])

    return lambda: [sum(executor.map(read_partition, partitions)) for _ in range(epoch_count)]


def solve_normal_equations(X, y):
    """Return the coefficients and a zero intercept."""
    return np.linalg.solve(X.T @ X, X.T @ y), 0.0


def solve_centered_normal_equations(X, y, sample_weight=None):
    """Return the coefficients and the intercept, computed in float64."""
    X, y = np.asarray(X, np.float64), np.asarray(y, np.float64)
    weights = np.ones(len(y)) if sample_weight is None else sample_weight.astype(np.float64)
    total_weight = weights.sum()
    X_mean, y_mean = weights @ X / total_weight, weights @ y / total_weight
    X, y = X - X_mean, y - y_mean
    if sample_weight is not None:
        X, y = X * np.sqrt(weights)[:, None], (y.T * np.sqrt(weights)).T
    coefficients = solve_normal_equations(X, y)[0]
    return coefficients, y_mean - X_mean @ coefficients


def initialize_layers(layer_sizes, dtype=np.float32):
    """Return Glorot-uniform weights and zero biases for each layer."""
    return [
        (RNG.uniform(-1, 1, (m, n)).astype(dtype) * (6 / (m + n)) ** 0.5, np.zeros(n, dtype))
        for m, n in itertools.pairwise(layer_sizes)
    ]


def run_forward_pass(layers, X, activate):
    for W, b in layers[:-1]:
        X = activate(X @ W + b)
    return X @ layers[-1][0] + layers[-1][1]


def create_jax_prediction(X, layer_sizes):
    layers, X = jax.device_put((initialize_layers(layer_sizes), X))
    predict = jax.jit(functools.partial(run_forward_pass, activate=jax.nn.relu))
    predict(layers, X)
    return lambda: predict(layers, X).block_until_ready()


def create_jax_training(
    X, Y, layer_sizes, activation, is_classifier, solver, learning_rate, batch_size, epoch_count
):
    """The timed function returns a function from X to the raw predictions."""
    activate, tree_map = getattr(jax.nn, activation), jax.tree.map

    def compute_loss(layers, X, Y):
        z = run_forward_pass(layers, X, activate)
        return (-Y * jax.nn.log_softmax(z) if is_classifier else (z - Y) ** 2 / 2).sum() / len(X)

    def update(state, X, Y):
        layers, first_moment, second_moment, t = state
        gradient = jax.grad(compute_loss)(layers, X, Y)
        if solver == "sgd":
            return tree_map(lambda w, g: w - learning_rate * g, layers, gradient), *state[1:]
        first_moment = tree_map(lambda m, g: 0.9 * m + 0.1 * g, first_moment, gradient)
        second_moment = tree_map(lambda v, g: 0.999 * v + 0.001 * g * g, second_moment, gradient)
        step_scale = learning_rate * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t)
        layers = tree_map(
            lambda w, m, v: w - step_scale * m / (jax.numpy.sqrt(v) + 1e-8),
            layers,
            first_moment,
            second_moment,
        )
        return layers, first_moment, second_moment, t + 1

    layers = initialize_layers(layer_sizes, X.dtype)
    moments = tree_map(np.zeros_like, layers) if solver == "adam" else None
    initial_state = layers, moments, moments, np.float32(1)
    run_epochs = create_jax_epochs(update, initial_state, X, Y, batch_size, epoch_count)
    return lambda: functools.partial(run_forward_pass, run_epochs()[0], activate=activate)


def build_torch_model(layer_sizes, activation):
    activation_class = {"sigmoid": torch.nn.Sigmoid, "relu": torch.nn.ReLU}[activation]
    modules = []
    for m, n in itertools.pairwise(layer_sizes):
        modules += torch.nn.Linear(m, n), activation_class()
    return torch.nn.Sequential(*modules[:-1])


def create_torch_prediction(X, layer_sizes):
    model = build_torch_model(layer_sizes, "relu")
    return torch.no_grad()(lambda: model(torch.from_numpy(X)))


def create_torch_training(
    X, Y, layer_sizes, activation, is_classifier, solver, learning_rate, batch_size, epoch_count
):
    """The timed function returns a function from X to the raw predictions."""
    X, Y = torch.from_numpy(X), torch.from_numpy(Y)
    optimizer_class = torch.optim.Adam if solver == "adam" else torch.optim.SGD

    def run_epochs():
        model = build_torch_model(layer_sizes, activation).to(X.dtype)
        optimizer = optimizer_class(model.parameters(), learning_rate, fused=True)
        for _ in range(epoch_count):
            for row_indices in torch.randperm(len(X)).split(batch_size):
                optimizer.zero_grad()
                z = model(X[row_indices])
                if is_classifier:
                    loss = torch.nn.functional.cross_entropy(z, Y[row_indices])
                else:
                    loss = torch.nn.functional.mse_loss(z, Y[row_indices]) / 2
                loss.backward()
                optimizer.step()
        return lambda X: model(torch.from_numpy(X)).detach().numpy()

    return run_epochs
