"""The precision of source columns: floats narrower than X, and integers wider than float64."""

import functools
import re
from typing import Any

import numpy as np

from cgd._data.frames import get_column
from cgd._data.integer_ranges import IntegerRanges
from cgd._data.matrix import is_scipy_sparse
from cgd._data.schema import format_column
from cgd._types import EPS, Array, Data, Labels

LARGE_INTEGER = 2.0**52


@functools.lru_cache
def get_dtype_epsilon(dtype: Any) -> float:
    name = str(dtype).lower()
    if re.search("float16|halffloat|f2", name):
        return float(np.finfo(np.float16).eps)
    # Arrow's name for float32 is "float".
    return float(np.finfo(np.float32).eps) if re.search(r"float(32|\[|$)|f4", name) else EPS


def find_rounding_epsilon(dtypes: list[Any], values: Any) -> Array | None:
    """Return each source column's machine epsilon, or None if none exceeds that of `values`."""
    epsilon = get_dtype_epsilon(values.dtype)
    if all(get_dtype_epsilon(dtype) <= epsilon for dtype in set(dtypes)):
        return None
    return np.full(values.shape[1], [max(epsilon, get_dtype_epsilon(dtype)) for dtype in dtypes])


def measure_integer_ranges(
    data: Data, values: Any, parameter_name: str, labels: Labels = None
) -> IntegerRanges:
    """Compare the large integers in `data` with `values`, their 2-D floating-point conversion."""
    if not values.shape[0] or (type(data) is np.ndarray and data.dtype == values.dtype):
        return {}
    # Rounding matters only if all values of a column are large, so one row finds the candidates.
    if is_scipy_sparse(values):
        first_row = slice(values.indptr[1])
        candidates = values.indices[first_row][np.abs(values.data[first_row]) >= LARGE_INTEGER]
    else:
        candidates = (np.abs(values[0]) >= LARGE_INTEGER).nonzero()[0]
    if not len(candidates):
        return {}
    if is_scipy_sparse(data):
        data = data.tocsc()
    elif isinstance(data, list | tuple):
        data = np.array(data, dtype=object)
    ranges = {}
    for j in candidates.tolist():
        column = get_column(data, j)
        if column.dtype.kind == "f" and column.itemsize <= 8:
            continue
        rounded = get_column(values, j)
        if not np.isfinite(rounded).all():
            continue  # reported by check_finite
        if column.dtype.kind in "iu":
            low_bits = column & 2047  # the other 53 bits convert exactly
            errors = ((column - low_bits).astype(np.float64) - rounded) + low_bits
        else:
            errors = np.array(
                [int(a) - int(b) for a, b in zip(column, rounded, strict=True)], float
            )
        minimum, maximum = float(rounded.min()), float(rounded.max())
        ranges[f"{parameter_name} {format_column(j, labels)}"] = (
            (minimum, float(errors[rounded == minimum].min())),
            (maximum, float(errors[rounded == maximum].max())),
            float(np.abs(errors).max()),
        )
    return ranges
