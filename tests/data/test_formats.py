"""Every accepted input format gives the result of the equivalent float64 array."""

import copy
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from support.arrays import assert_close
from support.entry_points import (
    ESTIMATOR_FACTORIES,
    FEATURE_NAMES,
    make_dataset,
    parametrize_entry_points,
    parametrize_estimators,
    to_pandas,
)
from support.specs import SHORT_FIT_PARAMETERS

import cgd


def to_unaligned(array):
    unaligned = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    unaligned[:] = array
    return unaligned


def to_read_only(array):
    return np.frombuffer(array.tobytes()).reshape(array.shape)


def to_arrow(array):
    if array.ndim == 1:
        return pa.chunked_array([array[:7], array[7:]])
    return pa.concat_tables(
        [pa.table(list(part.T), FEATURE_NAMES) for part in (array[:7], array[7:])]
    )


def to_noncanonical_csr(X):
    """Return X as CSR with unsorted indices and each element split into two duplicate entries."""
    row_count, column_count = X.shape
    indices = np.tile(np.arange(column_count)[::-1], 2 * row_count)
    values = np.tile(X[:, ::-1] / 2, 2).ravel()
    return sparse.csr_array((values, indices, np.arange(row_count + 1) * 2 * column_count), X.shape)


FRAME_CONVERTERS = {
    "pandas": to_pandas,
    "nullable": lambda array: to_pandas(array).astype("Int64"),
    "arrow-backed": lambda array: to_pandas(array).astype("double[pyarrow]"),
    "object frame": lambda array: to_pandas(array).astype(object),
    "polars": lambda array: (
        pl.DataFrame(array, FEATURE_NAMES, orient="row") if array.ndim == 2 else pl.Series(array)
    ),
    "arrow": to_arrow,
}
DENSE_CONVERTERS = FRAME_CONVERTERS | {
    "list": np.ndarray.tolist,
    "decimals": lambda array: np.vectorize(decimal.Decimal, otypes=[object])(array),
    "uint8": lambda array: array.astype(np.uint8),
    "float16": lambda array: array.astype(np.float16),
    "longdouble": lambda array: array.astype(np.longdouble),
    "big-endian": lambda array: array.astype(">f8"),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "unaligned": to_unaligned,
    "read-only": to_read_only,
    "empty mask": np.ma.masked_invalid,
    "polars integers": lambda array: FRAME_CONVERTERS["polars"](array.astype(np.int16)),
}
SPARSE_CONVERTERS = {
    format_name: lambda X, format_name=format_name: sparse.coo_array(X).asformat(format_name)
    for format_name in ("csr", "csc", "coo", "bsr", "lil", "dok", "dia")
}
SPARSE_CONVERTERS |= {
    "integers": lambda X: sparse.csr_matrix(X.astype(np.int8)),
    "noncanonical": to_noncanonical_csr,
    "pandas": lambda X: to_pandas(X).astype(pd.SparseDtype(float, 0)),
}


@parametrize_entry_points
def test_dense_formats_match_float64_array(entry_point):
    expected = entry_point(*make_dataset())
    for name, convert in DENSE_CONVERTERS.items():
        np.testing.assert_allclose(
            entry_point(*map(convert, make_dataset())), expected, 1e-9, err_msg=name
        )


@parametrize_entry_points
def test_sparse_formats_match_canonical_csr(entry_point):
    X, y, sample_weight = make_dataset()
    expected = entry_point(sparse.csr_matrix(X), y, sample_weight)
    for name, convert in SPARSE_CONVERTERS.items():
        np.testing.assert_allclose(
            entry_point(convert(X), y, sample_weight), expected, 1e-9, err_msg=name
        )


@parametrize_entry_points
def test_booleans_are_converted_to_zero_and_one(entry_point):
    X, y, sample_weight = make_dataset()
    assert_close(
        entry_point(X > 2, y > 12, sample_weight > 1),
        entry_point(1.0 * (X > 2), 1.0 * (y > 12), 1.0 * (sample_weight > 1)),
    )


@parametrize_entry_points
def test_inputs_are_not_modified(entry_point):
    X, y, sample_weight = make_dataset()
    matrix = to_noncanonical_csr(X)
    inputs = X, y, sample_weight, matrix.data, matrix.indices, matrix.indptr
    expected = copy.deepcopy(inputs)
    entry_point(X, y, sample_weight)
    entry_point(matrix, y, sample_weight)
    np.testing.assert_equal(inputs, expected)


@pytest.mark.parametrize(
    "create_estimator",
    [cgd.LinearRegression, cgd.PolynomialRegression, cgd.GDRegressor, cgd.MLPRegressor],
)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_single_row_and_constant_data_are_fitted_exactly(create_estimator, method):
    X, y, _ = make_dataset()
    for features, targets in (X[:1], y[:1]), (X, np.full(60, 0.1)), (X * 0 + 0.1, y * 0 - 3):
        assert_close(
            getattr(create_estimator(), method)(features, targets).predict(features), targets, 1e-12
        )


@pytest.mark.parametrize(
    "create_estimator",
    [
        cgd.LinearRegression,
        ESTIMATOR_FACTORIES["gd_default"],
        ESTIMATOR_FACTORIES["gd_minibatch"],
        lambda: cgd.MLPRegressor(**SHORT_FIT_PARAMETERS),
    ],
)
@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1), (0, 1e100), (0, 1e-100), (1e3, 1e100)])
def test_predictions_are_invariant_to_extreme_shift_and_scale(create_estimator, shift, scale):
    X, y, sample_weight = make_dataset()
    X_transformed = (X + shift) * scale
    predictions = (
        create_estimator().fit(X_transformed, y * scale, sample_weight).predict(X_transformed)
        / scale
    )
    assert_close(predictions, create_estimator().fit(X, y, sample_weight).predict(X), 1e-6)


@pytest.mark.parametrize("convert", FRAME_CONVERTERS.values(), ids=FRAME_CONVERTERS)
@parametrize_estimators
def test_frame_columns_set_feature_names(convert, create_estimator):
    X, y, _ = make_dataset()
    model = create_estimator().fit(convert(X), y)
    assert model.feature_names_in_.tolist() == FEATURE_NAMES
    with pytest.raises(ValueError, match="same order"):
        model.predict(to_pandas(X)[FEATURE_NAMES[::-1]])


@parametrize_estimators
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, np.float32, sparse.csr_array])
def test_empty_input_gives_empty_predictions(create_estimator, convert):
    X, y, _ = make_dataset()
    assert create_estimator().fit(convert(X), y).predict(convert(X[:0])).shape == (0,)


@pytest.mark.parametrize("estimator_class", [cgd.GDRegressor, cgd.LinearRegression])
@pytest.mark.parametrize("shape", [(1, 2), (10, 1), (10, 5000)])
def test_csr_without_stored_values_fits_mean(backend, estimator_class, shape):
    X, y = sparse.csr_array(shape), np.arange(1.0, shape[0] + 1)
    model = estimator_class(backend=backend).fit(X, y, y)
    assert not model.coef_.any()
    assert model.intercept_ == pytest.approx(np.average(y, weights=y))
