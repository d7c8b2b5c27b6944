"""pandas, Polars, Arrow and xarray tables as one numeric array, and their row labels."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from cgd._data.columns import NumericColumn, is_instance_of, is_series, read_column
from cgd._data.encoding import KIND_NAMES
from cgd._data.matrix import is_scipy_sparse
from cgd._data.schema import check_unique_labels
from cgd._types import FLOAT_DTYPES, Array, Data, Labels


def is_dask(value: Any) -> bool:
    if not hasattr(type(value), "__dask_graph__"):
        return False
    # xarray objects have that method whatever their storage.
    return not is_instance_of(value, "xarray", "DataArray", "Dataset", "Variable") or bool(
        value.chunks
    )


def create_nonnumeric_error(parameter_name: str, column: object, kind: object) -> ValueError:
    subject = parameter_name if column is None else f"Column {column!r} of {parameter_name}"
    advice = "Convert it to a numeric dtype."
    if parameter_name == "X":
        advice = (
            "Drop it, or pass a data frame to an estimator, which encodes text, categories and "
            "dates. For an array, list the column in the estimator's categorical_features."
        )
    elif parameter_name == "y":
        advice = (
            "Regression needs a numeric target. Use LogisticRegression or MLPClassifier for "
            "class labels; "
            "otherwise convert y to numbers (pandas.to_numeric, or elapsed time for dates)."
        )
    return ValueError(f"{subject} holds {kind}, not numbers. {advice}")


def convert_xarray(data: Data) -> Data:
    """Return an in-memory xarray table as pandas, which keeps its labels; other data unchanged."""
    if is_instance_of(data, "xarray", "DataArray", "Dataset") and not data.chunks:
        return data.to_pandas() if 0 < len(data.sizes) < 3 else data
    return data


def get_column_labels(data: Data) -> Labels:
    if is_instance_of(data, "pandas", "DataFrame") or is_instance_of(data, "polars", "DataFrame"):
        return data.columns.tolist() if hasattr(data, "iloc") else data.columns
    return data.column_names if is_instance_of(data, "pyarrow", "Table", "RecordBatch") else None


def get_column(data: Data, index: int) -> Array:
    """Return one column without rounding. A 1-D input is its own column."""
    data = convert_xarray(data)
    if is_instance_of(data, "pandas", "DataFrame"):
        data = data.iloc[:, index]
    elif is_instance_of(data, "polars", "DataFrame") or is_instance_of(
        data, "pyarrow", "Table", "RecordBatch"
    ):
        data = data[:, index] if hasattr(data, "to_series") else data.column(index)
    elif is_scipy_sparse(data):
        data = data[:, [index]].toarray()[:, 0]
    if is_instance_of(data, "polars", "Series") and "128" in str(data.dtype):
        return np.array(data.to_list(), dtype=object)  # NumPy has no 128-bit integers
    values = np.asarray(data)
    return values[:, index] if values.ndim == 2 else values


def get_series(frame: Data) -> list[Data]:
    if is_instance_of(frame, "pandas", "DataFrame"):
        return [series for _, series in frame.items()]
    return frame.get_columns() if hasattr(frame, "get_columns") else frame.columns


def is_numeric_frame(frame: Data, is_small: bool) -> bool:
    """Return whether a pandas frame converts to one matrix cheaply."""
    if not is_instance_of(frame, "pandas", "DataFrame"):
        return False
    dtypes = set(frame.dtypes.tolist())
    return _is_sparse(dtypes) or (
        _are_plain(dtypes) and (is_small or (dtypes.issubset(FLOAT_DTYPES) and len(dtypes) == 1))
    )


def is_numeric_row(data: Data) -> bool:
    """For one row of a pandas frame, the values are quicker to get than the dtypes."""
    is_row = is_instance_of(data, "pandas", "DataFrame") and len(data) == 1
    return is_row and data.to_numpy().dtype.kind == "f"


def _is_sparse(dtypes: Collection[Any]) -> bool:
    return all(getattr(t, "fill_value", None) == 0 and t.kind in "biuf" for t in dtypes)


def _are_plain(dtypes: Collection[Any]) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)


def read_frame(data: Data, parameter_name: str) -> tuple[Any, Labels, list[Any]] | None:
    """Return the values (NaN for nulls), labels and column dtypes; None if `data` is no frame."""
    data = convert_xarray(data)
    if is_instance_of(data, "polars", "LazyFrame"):
        raise TypeError(f"{parameter_name} is a Polars LazyFrame. Call .collect() on it first.")
    if is_series(data):
        if _are_plain([dtype := getattr(data, "dtype", None)]):
            return data.to_numpy(), None, [dtype]
        values, dtypes = _stack_columns(
            [data], [getattr(data, "name", None) or None], len(data), parameter_name
        )
        return values[:, 0], None, dtypes
    if (labels := get_column_labels(data)) is None:
        return None
    if labels and is_instance_of(data, "pandas", "DataFrame"):
        unique_dtypes = set(dtypes := data.dtypes.tolist())
        if _are_plain(unique_dtypes):
            return (
                data.to_numpy(np.float64) if len(unique_dtypes) > 1 else data.to_numpy(),
                labels,
                dtypes,
            )
        if _is_sparse(unique_dtypes):
            if len(unique_dtypes) > 1:
                data = data.astype(sys.modules["pandas"].SparseDtype(np.float64, 0.0))
            return data.sparse.to_coo(), labels, dtypes
    if parameter_name == "X":
        check_unique_labels(labels)
    values, dtypes = _stack_columns(get_series(data), labels, len(data), parameter_name)
    return values, labels, dtypes


def _stack_columns(
    series: list[Data], labels: Sequence[object], row_count: int, parameter_name: str
) -> tuple[Array, list[Any]]:
    columns = []
    for data, label in zip(series, labels, strict=True):
        name = parameter_name if label is None else f"Column {label!r} of {parameter_name}"
        column = read_column(data, name)
        if not isinstance(column, NumericColumn) or column.kind not in ("number", "null"):
            raise create_nonnumeric_error(parameter_name, label, KIND_NAMES[column.kind])
        columns.append(column)
    dtypes = [column.get_source_dtype() for column in columns]
    values = np.empty(
        (row_count, len(columns)), np.float32 if set(dtypes) == {np.dtype("f4")} else float, "F"
    )
    for j, column in enumerate(columns):
        np.concatenate(column.segments, out=values[:, j], casting="unsafe")
    return values, dtypes


def check_row_order(**inputs: Data) -> None:
    """Rows pair by position, so raise if pandas indexes have the same labels in another order."""
    frames = {
        name: convert_xarray(data)
        for name, data in inputs.items()
        if not isinstance(data, np.ndarray | None)
    }
    indexes = [
        (name, data.index)
        for name, data in frames.items()
        if is_instance_of(data, "pandas", "DataFrame", "Series")
    ]
    for i, (name, index) in enumerate(indexes):
        for other_name, other_index in indexes[:i]:
            if _is_permutation(index, other_index):
                raise ValueError(
                    f"{other_name} and {name} have the same pandas index labels in different "
                    "orders, and rows pair by position. If the rows already correspond, as when "
                    f"only one index was reset (reset_index, merge), pass {name}.to_numpy(). "
                    "Only if each label identifies the same row in both, call sort_index() on both."
                )


def _is_permutation(index: Any, other: Any) -> bool:
    """Return whether two pandas indexes, of any dtypes, have equal labels in different orders."""
    if index.equals(other):
        return False
    if index.dtype != other.dtype:
        index, other = index.astype(object), other.astype(object)
    return not index.equals(other) and index.isin(other).all() and other.isin(index).all()
