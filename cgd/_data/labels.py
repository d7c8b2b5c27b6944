"""A classifier's targets: one label of any type for each row, or a row of 0s and 1s."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from cgd._data.arrays import check_finite, has_masked_items, is_masked, read_numbers
from cgd._data.columns import is_instance_of, is_missing
from cgd._data.frames import is_dask
from cgd._data.matrix import is_scipy_sparse
from cgd._data.reading import check_targets_present
from cgd._exceptions import emit_warning
from cgd._types import Array, Data


def read_labels(y: Data) -> Array:
    """Return labels of shape (row_count,), or indicators of shape (row_count, label_count)."""
    check_targets_present(y)
    if is_dask(y):
        read_numbers(y, "y")
    labels = _convert_labels(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected. It is read as one."
        emit_warning(message, DataConversionWarning)
        labels = labels[:, 0]
    if labels.ndim != 1:
        return _read_indicators(y)
    if labels.dtype.kind == "c":
        read_numbers(labels, "y")
    if labels.dtype.kind in "OTmM":
        _check_missing_labels(labels)
    if labels.dtype.kind == "O" and all(isinstance(v, int | float | np.number) for v in labels):
        numbers = np.array(values := labels.tolist())
        if numbers.tolist() == values:  # integers beyond int64 may have been rounded
            labels = numbers
    if labels.dtype.kind == "f":
        check_finite(labels, "y")
        if (labels != labels.round()).any():
            raise ValueError(
                "Unknown label type: y is continuous. Use a regressor, such as MLPRegressor."
            )
    return labels


def _convert_labels(y: Data) -> Array:
    """Return y as an array, in which masked and null labels are None, NaN, NA or NaT."""
    if is_scipy_sparse(y):
        return y.toarray()
    if is_masked(y):
        return np.where(np.ma.getmaskarray(y), np.array(None), y.data.astype(object))
    if has_masked_items(y):
        return np.array([_convert_labels(item).tolist() for item in y], dtype=object)
    if is_instance_of(y, "pyarrow", "Table", "RecordBatch") and y.num_columns == 1:
        return _convert_labels(y.column(0))[:, None]
    if is_instance_of(y, "pyarrow", "Array", "ChunkedArray") and hasattr(y.type, "index_type"):
        y = y.cast(y.type.value_type)  # converting a dictionary to NumPy discards its nulls
    labels = np.asarray(y)
    if labels.dtype.kind in "SU" and isinstance(y, list | tuple):
        _check_missing_labels(np.array(y, dtype=object).ravel())  # NaN has become "nan"
    elif (
        is_instance_of(y, "pandas", "Series", "DataFrame") and (nulls := np.asarray(y.isna())).any()
    ):
        return np.where(nulls, np.array(None), labels.astype(object))
    return labels


def _check_missing_labels(labels: Array) -> None:
    if labels.dtype.kind in "mM":
        rows: Iterator[Any] = iter(np.flatnonzero(np.isnat(labels)))
    else:
        rows = (i for i, v in enumerate(labels) if type(v) is not str and is_missing(v))
    if (row := next(rows, None)) is not None:
        raise ValueError(
            f"y has a missing label (NaN, NaT, null or masked) at row {row}, counting from 0."
        )


def _read_indicators(y: Data) -> Array:
    values = read_numbers(y, "y")[0]
    values = values.toarray() if is_scipy_sparse(values) else values
    if values.ndim == 2:
        check_finite(values, "y")
    if values.ndim != 2 or not ((values == 0) | (values == 1)).all():
        raise ValueError(
            "Unknown label type: y must hold one label for each row, or for several labels at "
            "once, a column of 0s and 1s for each."
        )
    return values


def find_classes(labels: Array) -> Array:
    try:
        return np.unique(labels)
    except TypeError:
        types = " and ".join(sorted({type(label).__name__ for label in labels.flat}))
        raise TypeError(
            f"The labels of y mix types that cannot be ordered: {types}. Convert them to one type."
        ) from None
