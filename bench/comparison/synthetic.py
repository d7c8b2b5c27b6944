"""Seeded synthetic data sets. Each generator returns X and y."""

import functools

import numpy as np
from scipy import sparse
lazy import pandas as pd

SHAPES = {"2M × 10": (2_000_000, 10), "500k × 100": (500_000, 100), "50k × 1000": (50_000, 1000)}


@functools.lru_cache(maxsize=1)
def make_gaussian(row_count, column_count):
    """Return standard normal columns and a linear target with noise of variance 1."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count))
    return X, X @ rng.standard_normal(column_count) + rng.standard_normal(row_count)


def make_ill_conditioned(row_count, column_count):
    """Return nearly collinear columns, with a condition number above 1e8."""
    X, y = make_gaussian(row_count, column_count)
    return X[:, :1] + X * np.logspace(0, -8, column_count), y


def make_sinusoidal(row_count, column_count):
    X = np.random.default_rng(0).uniform(-2, 3, (row_count, column_count))
    return X, np.sin(X).sum(axis=1) + make_gaussian(row_count, column_count)[0][:, 0] / 10


def make_sparse(row_count, column_count, row_nnz):
    """Return a CSR matrix with `row_nnz` stored values in each row, and a linear target."""
    rng = np.random.default_rng(0)
    stride = column_count // row_nnz
    indices = rng.integers(0, stride, (row_count, row_nnz)) + stride * np.arange(row_nnz)
    data = rng.standard_normal(row_count * row_nnz)
    indptr = np.arange(row_count + 1, dtype=np.int32) * row_nnz
    X = sparse.csr_matrix(
        (data, indices.astype(np.int32).ravel(), indptr), (row_count, column_count)
    )
    return X, X @ rng.standard_normal(column_count) + rng.standard_normal(row_count)


def make_images(row_count):
    """Return float32 data with MNIST's 784 columns and 10 classes."""
    X = np.random.default_rng(0).standard_normal((row_count, 784), np.float32) / 3
    return X, X[:, :10].argmax(axis=1)


def make_nonlinear(row_count):
    """Return 9 float32 columns and a nonlinear target."""
    X = make_gaussian(row_count, 9)[0].astype(np.float32)
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2]


def make_correlated(row_count, column_count=10, correlation=0.99, seed=0):
    """Return correlated columns with scales from 1e-4 to 1e5, and means of 20 times the scale."""
    rng = np.random.default_rng(seed)
    Z = rng.standard_normal((row_count, column_count))
    for j in range(1, column_count):
        Z[:, j] = correlation * Z[:, j - 1] + np.sqrt(1 - correlation**2) * Z[:, j]
    y = Z @ rng.standard_normal(column_count) + rng.standard_normal(row_count) + 50
    return (Z + 20) * np.logspace(-4, 5, column_count), y


def convert_storage(X, storage_format):
    """Return X in Fortran order for "F", as a DataFrame for "frame", and otherwise unchanged."""
    if storage_format == "frame":
        return pd.DataFrame(X)
    return np.asfortranarray(X) if storage_format == "F" else X
