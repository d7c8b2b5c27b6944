"""Validation of X, y and sample_weight into a Dataset."""

import functools
import math
import numbers
from typing import Any

import numpy as np

from cgd._data.arrays import check_finite, is_plain_array, read_numbers, read_numbers_and_dtypes
from cgd._data.dataset import Dataset
from cgd._data.frames import check_row_order
from cgd._data.integer_ranges import IntegerRanges, check_integer_ranges
from cgd._data.matrix import DenseMatrix, is_scipy_sparse, wrap_matrix
from cgd._data.precision import find_rounding_epsilon, measure_integer_ranges
from cgd._data.schema import FeatureSchema, check_unique_labels, encode_labels
from cgd._types import Array, Data, Labels

_get_plain_schema = functools.lru_cache(FeatureSchema)


def validate_features(X: Data, *, accepts_1d: bool = False) -> Dataset:
    """With `accepts_1d`, an X of shape (row_count,) is one column."""
    if is_plain_array(X, 2):
        return Dataset(DenseMatrix(X), None, None, len(X), _get_plain_schema(X.shape[1]))
    values, labels, dtypes = read_numbers_and_dtypes(X, "X")
    if values.ndim == 1 and accepts_1d:
        values = values[:, None]
    if values.ndim != 2:
        raise create_dimension_error(X, values.shape)
    row_count, column_count = values.shape
    if column_count == 0:
        raise ValueError(
            f"X has 0 feature(s) (shape={values.shape}) while a minimum of 1 is required."
        )
    epsilon = find_rounding_epsilon(dtypes, values) if dtypes else None
    return Dataset(
        wrap_matrix(values), None, None, row_count, create_schema(column_count, labels), epsilon
    )


def create_schema(column_count: int, labels: Labels) -> FeatureSchema:
    check_unique_labels(labels)
    is_named = labels is not None and all(isinstance(label, str) for label in labels)
    return FeatureSchema(column_count, encode_labels(labels), is_named)


def create_dimension_error(X: Data, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"X must be a 2-D table of rows and columns, but has shape {shape}. "
        f"Reshape your data with {_suggest_reshape(X, len(shape))}."
    )


def _suggest_reshape(X: Data, dimension_count: int) -> str:
    array = "X" if isinstance(X, np.ndarray) else "np.asarray(X)"
    if dimension_count > 2:
        return f"{array}.reshape(len(X), -1), which flattens each sample into one row"
    if hasattr(X, "to_frame") and hasattr(X, "iloc"):
        return "X.to_frame() if it is one feature, or X.to_frame().T if it is one row"
    return (
        f"{array}.reshape(-1, 1) if it is one feature, or {array}.reshape(1, -1) if it is one row"
    )


def validate_dataset(
    X: Data, y: Data, sample_weight: Data, *, accepts_1d: bool = False, is_partial: bool = False
) -> Dataset:
    """A partial dataset is a chunk or a partition, so it may have no rows or no weight."""
    is_plain = sample_weight is None and is_plain_array(X, 2) and is_plain_array(y, 1)
    if is_plain and len(X) == len(y):
        return Dataset(DenseMatrix(X), y[:, None], None, len(y), _get_plain_schema(X.shape[1]))
    features = validate_features(X, accepts_1d=accepts_1d)
    values, labels = features.X.array, features.schema.column_labels
    ranges = {} if values is X else measure_integer_ranges(X, values, "X", labels)
    return validate_rows(features, X, y, sample_weight, is_partial, ranges)


def validate_rows(
    features: Dataset,
    X: Data,
    y: Data,
    sample_weight: Data,
    is_partial: bool,
    ranges: IntegerRanges,
) -> Dataset:
    """Add targets and weights to the `features` that were read from X."""
    matrix, _, weights, total_weight, schema, epsilon = features[:6]
    if matrix.row_count == 0 and not is_partial:
        raise ValueError(
            f"X has 0 sample(s) (shape=(0, {schema.column_count})) while a minimum of 1 is "
            "required."
        )
    targets, target_labels, target_ranges = validate_targets(y, matrix.row_count)
    ranges = target_ranges | ranges
    if ranges and not is_partial:
        check_integer_ranges(ranges)
    if sample_weight is not None:
        weights, total_weight = validate_sample_weight(sample_weight, matrix.row_count)
        if total_weight == 0 and not is_partial:
            raise ValueError("Every sample_weight is zero, so there is nothing to fit.")
    if type(y) is not np.ndarray or sample_weight is not None:
        check_row_order(X=X, y=y, sample_weight=sample_weight)
    schema = FeatureSchema(*schema[:3], targets.shape[1:], target_labels, ranges)
    targets = targets[:, None] if targets.ndim == 1 else targets
    return Dataset(matrix, targets, weights, total_weight, schema, epsilon)


def check_targets_present(y: Data) -> None:
    if y is None:
        raise ValueError("This call requires y to be passed, but the target y is None.")


def validate_targets(y: Data, row_count: int) -> tuple[Array, Labels, IntegerRanges]:
    """Return y with shape (row_count,) or (row_count, output_count), its labels and its ranges."""
    check_targets_present(y)
    values, labels = read_numbers(y, "y")
    values = _validate_row_values(values, "y", row_count, (1, 2))
    if values is y:
        return values, None, {}
    columns = values[:, None] if values.ndim == 1 else values
    return values, encode_labels(labels), measure_integer_ranges(y, columns, "y", labels)


def _validate_row_values(
    values: Any, parameter_name: str, row_count: int, dimension_counts: tuple[int, ...]
) -> Array:
    if is_scipy_sparse(values):
        values = values.toarray()
    if values.ndim not in dimension_counts or 0 in values.shape[1:]:
        shapes = "(n,) or (n, outputs)" if 2 in dimension_counts else "(n,)"
        raise ValueError(
            f"{parameter_name} must have shape {shapes}, but has shape {values.shape}."
        )
    if len(values) != row_count:
        raise create_row_count_error(parameter_name, row_count, len(values))
    return values


def create_row_count_error(parameter_name: str, expected: int, actual: int) -> ValueError:
    return ValueError(
        f"X and {parameter_name} have inconsistent numbers of rows: {expected} and {actual}."
    )


def validate_offset(X: Data, offset: Data, row_count: int, output_count: int) -> Array:
    """Return shape (row_count, output_count)."""
    check_row_order(X=X, offset=offset)
    values = read_numbers(offset, "offset")[0]
    values = np.full(row_count, values) if values.ndim == 0 else values
    if not row_count:
        return np.zeros((0, output_count))
    check_finite(values := _validate_row_values(values, "offset", row_count, (1, 2)), "offset")
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[1] != output_count:
        raise ValueError(
            f"offset must have {output_count} column(s), one for each row of coef_, but has "
            f"{values.shape[1]}."
        )
    return values


def is_scalar(value: Data) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()


def validate_sample_weight(sample_weight: Data, row_count: int) -> tuple[Array, float]:
    """Return the weights and their sum."""
    weights = read_numbers(sample_weight, "sample_weight")[0]
    if weights.ndim == 0:
        weights = np.full(row_count, weights)
    elif weights.shape[1:] == (1,) and not is_scipy_sparse(weights):
        weights = weights[:, 0]
    weights = _validate_row_values(weights, "sample_weight", row_count, (1,))
    with np.errstate(all="ignore"):
        total = float(weights.sum(dtype=np.float64))
    if not math.isfinite(total):
        check_finite(weights, "sample_weight")
        raise ValueError("sample_weight is too large: its sum overflows.")
    if weights.min(initial=0) < 0:
        row = int(np.argmax(weights < 0))
        raise ValueError(f"sample_weight must not be negative, but is {weights[row]} at row {row}.")
    return weights, total
