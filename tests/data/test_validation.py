"""Invalid input raises a ValueError that names the cause and the position."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from support import cases
from support.entry_points import (
    ENTRY_POINTS,
    make_dataset,
    parametrize_entry_points,
    parametrize_estimators,
    to_pandas,
)

import cgd


@parametrize_entry_points
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nonfinite_element_error_names_position(entry_point, value):
    for convert in np.asarray, np.asfortranarray, np.float32, sparse.csc_array:
        X, y, sample_weight = make_dataset()
        X[41, 1], sample_weight[41] = value, 0
        with pytest.raises(ValueError, match=r"X has .* at row 41, column 1"):
            entry_point(convert(X), y, sample_weight)
    for i, name in (1, "y"), (2, "sample_weight"):
        inputs = make_dataset()
        inputs[i][17] = value
        with pytest.raises(ValueError, match=f"{name} has .* at row 17"):
            entry_point(*inputs)


def test_nonfinite_error_names_position_on_each_backend(backend):
    case = cases.make_nonfinite_case()
    model = cgd.LinearRegression(backend=backend)
    with pytest.raises(ValueError, match="row 17"):
        model.fit(case["X"], case["y"])
    with pytest.raises(ValueError, match="infinity at row 5, column 1"):
        model.fit(case["X_nonfinite"], case["y_finite"])


@parametrize_estimators
def test_null_error_names_column_in_fit_and_predict(create_estimator):
    X, y, _ = make_dataset()
    model = create_estimator().fit(to_pandas(X), y)
    X[8, 1] = np.nan
    nullable = to_pandas(X).astype("Int64")
    for frame in nullable, pa.Table.from_pandas(nullable), pl.from_pandas(nullable):
        for method in lambda f: create_estimator().fit(f, y), model.predict:
            with pytest.raises(ValueError, match=r"row 8, column 1 \('rooms'\)"):
                method(frame)
    with pytest.raises(ValueError, match="row 8, column 1"):
        create_estimator().fit(np.ma.masked_array(np.nan_to_num(X), np.isnan(X)), y)


@pytest.mark.parametrize(
    "column",
    [
        ["a"] * 60,
        ["1"] * 60,
        pd.Categorical([1] * 60),
        pd.date_range("2020", periods=60),
        pd.to_timedelta(range(60)),
    ],
    ids=["text", "digits", "category", "date", "duration"],
)
@pytest.mark.parametrize("convert", [pd.DataFrame, pa.Table.from_pandas], ids=["pandas", "arrow"])
def test_non_numeric_column_error_names_column(column, convert):
    X, y, _ = make_dataset()
    with pytest.raises(ValueError, match=r"'town' of X .* estimator"):
        cgd.least_squares(convert(to_pandas(X).assign(town=column)), y)


def test_polars_string_column_error_names_column():
    with pytest.raises(ValueError, match="'town' of X"):
        cgd.least_squares(pl.DataFrame({"age": [1, 2], "town": ["a", "b"]}), [1, 2])


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_invalid_dataset_raises_value_error(name):
    (X, y, sample_weight), entry_point = make_dataset(), ENTRY_POINTS[name]
    # partial_fit accepts a chunk of zero total weight, and the estimator stays unfitted.
    is_partial = name.endswith("partial_fit")
    for inputs, message in [
        ((X + 1j, y, sample_weight), "Complex"),
        ((X, y + 1j, sample_weight), "Complex"),
        ((X, y, sample_weight - 2), "negative"),
        ((X, y, 0 * sample_weight), "not fitted" if is_partial else "is zero"),
        ((X, y[1:], sample_weight), "60 and 59"),
        ((X, y, sample_weight[1:]), "60 and 59"),
        ((X[:0], y[:0], None), "not fitted" if is_partial else "0 sample"),
        ((X[:, :, None], y, sample_weight), "2-D"),
        (([[1, 2, 3], [4]], [1, 2], None), "equal length"),
        ((to_pandas(X), to_pandas(y)[::-1], None), "different orders"),
        ((X * 1e200, y * 1e200, sample_weight), "too large"),
    ]:
        with pytest.raises(ValueError, match=message):
            entry_point(*inputs)


@parametrize_entry_points
@pytest.mark.parametrize("index", [3, -1, 2**30])
def test_out_of_range_sparse_index_raises_value_error(entry_point, index):
    X, y, sample_weight = make_dataset()
    matrix = sparse.csr_array(X)
    matrix.indices[20] = index
    with pytest.raises(ValueError, match=f"index {index} is out of range"):
        entry_point(matrix, y, sample_weight)
    matrix = sparse.csr_array(X)
    matrix.indptr[5] = 10**6
    with pytest.raises(ValueError, match="indptr"):
        entry_point(matrix, y, sample_weight)


@parametrize_estimators
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_single_nonfinite_element_in_large_dataset_is_detected(create_estimator, method):
    X = np.random.default_rng(0).standard_normal((30_000, 5))
    y, X[12_345, 4] = X[:, 0].copy(), np.inf
    with pytest.raises(ValueError, match="infinity at row 12345, column 4"):
        getattr(create_estimator(), method)(X, y)
