"""Each loss's derivatives against finite differences, and the kernels against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from cgd import _losses as losses
from cgd._backends import get_backend
from cgd._data.reading import validate_dataset

LOSSES = [
    losses.BINARY_LOG_LOSS,
    *(losses.TweedieLoss(power) for power in (1.0, 1.3, 2.0, 3.0)),
    losses.HuberLoss(0.7),
    losses.PinballLoss(0.2, 0.1),
]
rng = np.random.default_rng(0)
X = rng.normal(size=(301, 11)) * (rng.random((301, 11)) < 0.6)


def make_targets(loss):
    if loss is losses.BINARY_LOG_LOSS:
        return (X[:, :1] > 0).astype(float)
    if loss in (losses.MULTINOMIAL_LOG_LOSS, losses.SOFTMAX_QUADRATIC):
        return np.exp(losses.log_softmax(X[:, :5]))
    return np.exp(X[:, :1]) * (X[:, 1:2] > 0 if loss.parameter < 2 else 1)


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss.is_convex], ids=repr)
def test_derivatives_match_finite_differences(loss):
    y, raw_prediction, h = make_targets(loss), X[:, 2:3] + 0.01, 1e-6
    (upper, upper_negative_gradient), (lower, lower_negative_gradient) = (
        loss.compute_derivatives(raw_prediction + d, y) for d in (h, -h)
    )
    assert_allclose(
        loss.compute_derivatives(raw_prediction, y)[1], (lower - upper) / (2 * h), atol=1e-7
    )
    curvatures = loss.compute_curvatures(raw_prediction, y, np.ones(1))
    assert_allclose(
        curvatures, (lower_negative_gradient - upper_negative_gradient) / (2 * h), atol=1e-7
    )


def test_softmax_quadratic_is_the_hessian_product():
    loss, raw_prediction, direction = losses.MULTINOMIAL_LOG_LOSS, X[:, :5], X[:, 5:10]
    y = make_targets(loss)
    upper, lower = (
        loss.compute_derivatives(raw_prediction + h * direction, y)[1] for h in (1e-6, -1e-6)
    )
    actual = losses.SOFTMAX_QUADRATIC.compute_derivatives(
        direction, loss.apply_inverse_link(raw_prediction)
    )[1]
    assert_allclose(actual, (upper - lower) / 2e-6, atol=1e-8)


@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize(
    "loss",
    [*LOSSES, losses.HuberLoss(0.7, 0.1), losses.MULTINOMIAL_LOG_LOSS, losses.SOFTMAX_QUADRATIC],
    ids=lambda loss: f"{loss.name}-{loss.parameter}",
)
def test_kernel_matches_numpy(loss, convert, instruction_set):
    y = make_targets(loss)
    dataset = validate_dataset(convert(X), y, np.arange(len(X)) % 3.0)._replace(offset=np.sin(y))
    coefficients, results = np.cos(np.arange(12.0 * y.shape[1])).reshape(-1, 12), []
    for name in "cython", "numpy":
        curvatures = np.empty(y.T.shape)
        sums = get_backend(name, 1).compute_loss_gradient(
            dataset, loss, coefficients, None, curvatures
        )
        results.append([*sums, curvatures][: 2 if loss is losses.SOFTMAX_QUADRATIC else 3])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-11, atol=1e-13 * np.abs(expected).max())


@pytest.mark.parametrize("shape", [(300, 64, 6), (1001, 77, 10), (257, 130, 17)])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_many_outputs_of_long_rows_match_numpy(shape, is_shifted, instruction_set):
    (row_count, column_count, output_count), rng = shape, np.random.default_rng(0)
    dataset = validate_dataset(
        rng.normal(size=(row_count, column_count)), rng.normal(size=(row_count, output_count)), None
    )
    arguments = (
        dataset,
        losses.SQUARED_ERROR,
        rng.normal(size=(output_count, column_count + 1)),
        np.ones(column_count) if is_shifted else None,
    )
    actual, expected = (
        get_backend(b, 2).compute_loss_gradient(*arguments) for b in ("cython", "numpy")
    )
    assert_allclose(np.column_stack(actual), np.column_stack(expected), atol=1e-9)


@pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: f"{loss.name}-{loss.parameter}")
def test_huge_predictions_do_not_overflow(loss, backend):
    dataset = validate_dataset(X, make_targets(loss), None)
    sums = get_backend(backend, 1).compute_loss_gradient(dataset, loss, np.full((1, 12), 1e6), None)
    assert all(np.isfinite(values).all() for values in sums)
