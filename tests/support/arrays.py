"""Array conversion and comparison."""

import numpy as np
from scipy import sparse


def assert_close(actual, expected, tolerance=1e-10):
    """Compare with `tolerance` relative to max(abs(expected)), to allow for cancellation."""
    assert np.shape(actual) == np.shape(expected)
    max_magnitude = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * max_magnitude, equal_nan=False
    )


def to_dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, np.float64)


def flatten_parameters(model):
    if hasattr(model, "coefs_"):
        return np.concatenate([a.ravel() for a in model.coefs_ + model.intercepts_])
    if hasattr(model, "coef_"):
        return np.append(model.coef_, np.ravel(model.intercept_))
    return np.append(model.coef, np.ravel(model.intercept))
