"""Conversion of numeric input to floating-point arrays that the kernels can read."""

import datetime
from collections import deque
from typing import Any

import numpy as np

from cgd._data.columns import NULL_TYPE_NAMES
from cgd._data.frames import create_nonnumeric_error, is_dask, read_frame
from cgd._data.matrix import is_scipy_sparse, wrap_matrix
from cgd._data.schema import format_column
from cgd._data.sparse import read_sparse
from cgd._types import FLOAT_DTYPES, Array, Data, Labels

NONNUMERIC_TYPES = str, bytes, datetime.date, datetime.timedelta, np.datetime64, np.timedelta64


def is_plain_array(data: Data, dimension_count: int) -> bool:
    """Return whether `data` is a nonempty array that needs no conversion."""
    if type(data) is not np.ndarray or data.ndim != dimension_count:
        return False
    return (
        data.dtype in FLOAT_DTYPES
        and (flags := data.flags).forc
        and flags.aligned
        and data.size > 0
    )


def read_numbers(data: Data, parameter_name: str) -> tuple[Any, Labels]:
    """Return a float32 or float64 array or CSR matrix, copied only if necessary, and its labels."""
    return read_numbers_and_dtypes(data, parameter_name)[:2]


def read_numbers_and_dtypes(data: Data, parameter_name: str) -> tuple[Any, Labels, list[Any]]:
    """Also return the source dtypes: one for each column, one for all, or none if unchanged."""
    labels: Labels = None
    dtypes: list[Any] = []
    if isinstance(data, float):
        return np.array(data), labels, dtypes
    if type(data) is not np.ndarray:
        if is_dask(data):
            raise TypeError(
                f"{parameter_name} is a Dask collection. An estimator's fit and score take "
                "those if X is one, and so does predict. Elsewhere, pass computed partitions."
            )
        data, labels, dtypes = read_frame(data, parameter_name) or (data, labels, dtypes)
        if is_scipy_sparse(data):
            _check_not_complex(data.dtype, parameter_name)
            return read_sparse(data, parameter_name), labels, dtypes or [data.dtype]
        data = _convert_to_array(data, parameter_name)
    if data.dtype not in FLOAT_DTYPES:
        data, dtypes = _convert_to_floats(data, parameter_name, labels), dtypes or [data.dtype]
    flags = data.flags
    if flags.aligned and (flags.forc or _has_unit_stride(data)):
        return data, labels, dtypes
    return data.copy(order="K"), labels, dtypes


def _has_unit_stride(array: Array) -> bool:
    return min(array.strides) > 0 and (array.ndim == 1 or array.itemsize in array.strides)


def _convert_to_array(data: Data, parameter_name: str) -> Array:
    if is_masked(data):
        return np.where(
            np.ma.getmaskarray(data), np.nan, read_numbers(data.data, parameter_name)[0]
        )
    try:
        if has_masked_items(data):
            data = [_convert_to_array(item, parameter_name) for item in data]
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(
            f"{parameter_name} is not a table with rows of equal length: {error}"
        ) from None


def is_masked(data: Data) -> bool:
    return isinstance(data, np.ndarray) and hasattr(data, "mask") and np.ma.is_masked(data)


def has_masked_items(data: Data) -> bool:
    """Return whether `data` is a sequence with masked arrays, whose masks np.asarray discards."""
    return isinstance(data, list | tuple | deque) and any(
        issubclass(kind, np.ndarray) and hasattr(kind, "mask") for kind in set(map(type, data))
    )


def _check_not_complex(dtype: np.dtype[Any], parameter_name: str) -> None:
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {parameter_name} holds complex numbers.")


def _convert_to_floats(array: Array, parameter_name: str, labels: Labels) -> Array:
    _check_not_complex(array.dtype, parameter_name)
    if array.dtype.kind == "O":
        has_nulls = False
        columns = array.T if array.ndim == 2 else array.reshape(1, -1)
        for j, column in enumerate(columns):
            name = labels[j] if labels else j if array.ndim == 2 else None
            for kind in set(map(type, column)):
                if kind.__name__ in NULL_TYPE_NAMES:
                    has_nulls = True
                elif issubclass(kind, NONNUMERIC_TYPES):
                    raise create_nonnumeric_error(
                        parameter_name, name, f"values of type {kind.__name__}"
                    )
                if issubclass(kind, complex | np.complexfloating):
                    _check_not_complex(np.dtype(complex), parameter_name)
        if has_nulls:
            is_null = np.vectorize(lambda value: type(value).__name__ in NULL_TYPE_NAMES)
            array = np.where(is_null(array), np.nan, array)
    elif array.dtype.kind not in "biuf":
        kind_name = "text" if array.dtype.kind in "SUT" else f"values of type {array.dtype}"
        raise create_nonnumeric_error(parameter_name, None, kind_name)
    is_float32 = array.dtype.kind == "f" and array.itemsize == 4
    try:
        return array.astype(np.float32 if is_float32 else np.float64)
    except OverflowError:
        raise ValueError(
            f"{parameter_name} holds an integer that is too large for float64."
        ) from None
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{parameter_name} holds something that is not a number: {error}"
        ) from None


def check_finite(values: Any, parameter_name: str, labels: Labels = None) -> None:
    """Raise a ValueError that locates the first missing or infinite element."""
    if found := wrap_matrix(values if values.ndim == 2 else values[:, None]).find_nonfinite():
        location = f", {format_column(found[1], labels)}" * (values.ndim == 2)
        raise create_nonfinite_error(parameter_name, found[0], location, found[2])


def create_nonfinite_error(parameter_name: str, row: int, column: str, value: float) -> ValueError:
    kind = "infinity" if np.isinf(value) else "a missing value (NaN, null or masked)"
    advice = ", or give the estimator handle_missing='impute'" * (
        parameter_name == "X" and not np.isinf(value)
    )
    return ValueError(
        f"{parameter_name} has {kind} at row {row}{column}, counting from 0. Fill it or drop the "
        f"row{advice}."
    )


def read_parameter(data: Data, parameter_name: str, *shapes: tuple[int, ...]) -> Array:
    """Read coefficients from the user, which must be finite and have one of `shapes`."""
    values = read_numbers(data, parameter_name)[0]
    if is_scipy_sparse(values):
        values = values.toarray()
    if shapes and values.shape not in shapes:
        raise ValueError(
            f"{parameter_name} has shape {values.shape}, but this data needs {shapes[0]}."
        )
    if np.count_nonzero(np.isfinite(values)) < values.size:
        raise ValueError(f"{parameter_name} holds NaN or infinity.")
    return values
