"""Workloads for MLP training."""

import functools

import numpy as np
from sklearn import neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import cgd
from comparison import datasets, peers
from comparison.harness import Workload
from comparison.workloads.metrics import count_bytes, create_mse_loss, to_matrix

MLP_EPOCH_COUNT = 2


def create_mlp_epochs(X, y, hidden_layer_sizes, activation, batch_size, learning_rate, solver):
    """MLP epochs at a constant learning rate. Integer `y` holds labels from 0 to 9."""
    is_classifier = y.dtype.kind != "f"
    Y = np.eye(10, dtype=X.dtype)[y] if is_classifier else y.reshape(len(y), -1)
    layer_sizes = X.shape[1], *hidden_layer_sizes, Y.shape[1]
    class_name = "MLPClassifier" if is_classifier else "MLPRegressor"
    parameters = {
        "hidden_layer_sizes": hidden_layer_sizes,
        "solver": solver,
        "batch_size": batch_size,
        "max_iter": MLP_EPOCH_COUNT,
        "random_state": 0,
        "momentum": 0.9 if solver == "adam" else 0.0,
    }
    model = getattr(cgd, class_name)(
        activation=activation,
        learning_rate=learning_rate,
        l2=0,
        standardize=False,
        tol=None,
        **parameters,
    )
    baseline = getattr(neural_network, class_name)(
        activation=activation.replace("sigmoid", "logistic"),
        learning_rate_init=learning_rate,
        alpha=0,
        **parameters,
    )
    baselines = {"scikit-learn": lambda: baseline.fit(X, y)}
    if isinstance(X, np.ndarray):
        arguments = X, Y, layer_sizes, activation, is_classifier, solver, learning_rate, batch_size
        if peers.import_optional("jax"):
            baselines["JAX"] = peers.create_jax_training(*arguments, MLP_EPOCH_COUNT)
        if peers.import_optional("torch"):
            baselines["PyTorch"] = peers.create_torch_training(*arguments, MLP_EPOCH_COUNT)

    def compute_loss(model):
        """Return 1 plus the error rate or the relative mean squared error on 5,000 rows."""
        h = np.asarray(model(X[:5000]) if callable(model) else model.predict(X[:5000]))
        if is_classifier:
            return 1 + np.mean((h.argmax(axis=1) if h.ndim == 2 else h) != y[:5000])
        return 1 + np.mean((h.reshape(len(h), -1) - Y[:5000]) ** 2) / Y.var()

    # A weight takes 6 operations per row, or 4 in the first layer, which has no input gradient.
    weight_counts = np.multiply(layer_sizes[:-1], layer_sizes[1:]).astype(float)
    weight_counts[0] *= to_matrix(X).size / len(y) / X.shape[1]
    return Workload(
        run=lambda: model.fit(X, y),
        baselines=baselines,
        compute_loss=compute_loss,
        loss_tolerance=0.1,
        iteration_count=MLP_EPOCH_COUNT,
        byte_count=count_bytes(X),
        flop_count=len(y) * (6 * weight_counts.sum() - 2 * weight_counts[0]),
        is_float32=Y.itemsize == 4,
    )


def create_wide_sparse_adam(wide_data, narrow_data):
    """Adam at the automatic learning rate, against itself on as many non-zeros in fewer columns."""

    def fit_mlp(X, y):
        parameters = {"max_iter": MLP_EPOCH_COUNT, "tol": None, "early_stopping": False}
        return cgd.MLPRegressor((16,), solver="adam", random_state=0, **parameters).fit(X, y)

    baseline_name = f"cgd on {narrow_data[0].shape[1]:,} columns"
    return Workload(
        run=functools.partial(fit_mlp, *wide_data),
        baselines={baseline_name: functools.partial(fit_mlp, *narrow_data)},
        compute_loss=create_mse_loss(*wide_data),
        expected_loss=wide_data[1].var(),
        iteration_count=MLP_EPOCH_COUNT,
    )


def create_default_mlp(train_data, test_data, class_name, add_scaling):
    """Complete fits with default parameters. `add_scaling` wraps only the baseline."""
    model = getattr(cgd, class_name)(random_state=0)
    baseline = add_scaling(getattr(neural_network, class_name)(random_state=0))
    return Workload(
        run=lambda: model.fit(*train_data),
        baselines={"scikit-learn": lambda: baseline.fit(*train_data)},
        compute_loss=lambda fitted: 1 - fitted.score(*test_data),
        loss_tolerance=0.2 if class_name == "MLPClassifier" else 0,
    )


def load_mnist_pixels(row_count):
    X, y = datasets.load_mnist("train")
    return X[:row_count].astype(np.float32) / 255, y[:row_count]


def create_california_mlp(X, y):
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)

    def add_scaling(model):
        pipeline = make_pipeline(StandardScaler(), model)
        return TransformedTargetRegressor(pipeline, transformer=StandardScaler())

    return create_default_mlp((X, y), (X_test, y_test), "MLPRegressor", add_scaling)


def create_mnist_mlp(X, y):
    def add_scaling(model):
        return make_pipeline(FunctionTransformer(lambda X: X / 255), model)

    test_data = datasets.load_mnist("t10k")
    return create_default_mlp((X, y), test_data, "MLPClassifier", add_scaling)
