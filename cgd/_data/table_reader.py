"""An estimator's X: any table, with its categories, dates and missing values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cgd._data.columnar import ColumnarMatrix
from cgd._data.columns import NumericColumn, is_instance_of, is_series, read_column
from cgd._data.dataset import Dataset
from cgd._data.frames import (
    convert_xarray,
    get_column_labels,
    get_series,
    is_dask,
    is_numeric_frame,
    is_numeric_row,
)
from cgd._data.integer_ranges import IntegerRanges
from cgd._data.matrix import is_scipy_sparse
from cgd._data.precision import LARGE_INTEGER, measure_integer_ranges
from cgd._data.reading import (
    create_dimension_error,
    create_schema,
    validate_dataset,
    validate_features,
    validate_rows,
)
from cgd._data.schema import FeatureSchema, check_unique_labels
from cgd._data.table import Table, format_name, get_encoding
from cgd._data.table_encoding import encode_table
from cgd._data.table_statistics import measure_table
from cgd._types import Data
from cgd._validation import raise_invalid_parameter

MAX_COPIED_ELEMENTS = 1 << 16  # a smaller numeric frame is copied into one array
MAX_COLUMNAR_WIDTH = 2000  # and so is a wider one, whose columns would be slow to visit


class TableReader(NamedTuple):
    """The validated data frame parameters of an estimator."""

    categorical_features: Any
    imputes: bool
    handle_unknown: str
    owner: str  # the estimator's name, for errors

    def read_training_data(
        self,
        X: Data,
        y: Data,
        sample_weight: Data,
        previous: FeatureSchema | None,
        is_partial: bool,
    ) -> Dataset:
        """The encoding of the result extends that of the `previous` schema."""
        if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
            raise TypeError("Only predict takes a list of dicts. Pass pandas.DataFrame(X).")
        if (table := self.read_table(X, previous)) is None:
            return validate_dataset(X, y, sample_weight, is_partial=is_partial)
        dataset = attach_targets(table, X, y, sample_weight, is_partial)
        if previous is not None:
            previous.check_features(table.schema, self.owner, warns=False)
        statistics = measure_table(table, dataset.sample_weight, self.imputes)
        encoding = statistics.resolve_encoding(
            previous, not is_partial, self._find_categorical_indices(table.schema)
        )
        return encode_table(table, dataset, encoding)

    def read_partition(
        self, X: Data, y: Data, weights: Data, schema: FeatureSchema | None
    ) -> Dataset:
        """Read training rows under the final encoding of `schema`."""
        if (table := self.read_table(X, schema)) is None:
            return validate_dataset(X, y, weights, is_partial=True)
        dataset = attach_targets(table, X, y, weights, is_partial=True)
        return encode_table(table, dataset, get_encoding(schema or table.schema))

    def read_prediction_data(self, X: Data, schema: FeatureSchema) -> Dataset:
        table = None
        if schema.encoding or not (type(X) is np.ndarray or is_numeric_row(X)):
            table = _read_records(X, schema) or self.read_table(X, schema, is_training=False)
        if table is None:
            dataset = validate_features(X)
            schema.check_features(dataset.schema, self.owner)
            return dataset
        schema.check_features(table.schema, self.owner)
        return encode_table(
            table, _create_empty_dataset(table), get_encoding(schema), self.handle_unknown
        )

    def read_table(
        self,
        X: Data,
        fitted: FeatureSchema | None,
        is_training: bool = True,
        is_required: bool = False,
    ) -> Table | None:
        """Return None for input that is one numeric matrix."""
        encoding = fitted.encoding if fitted else None
        needs_columns = (
            is_required
            or bool(encoding)
            or (is_training and (self.imputes or self.categorical_features is not None))
        )
        if type(X) is np.ndarray and not needs_columns:
            return None
        if is_series(X):
            raise create_dimension_error(X, (len(X),))
        if (labels := get_column_labels(X := convert_xarray(X))) is not None:
            is_small = (
                len(X) * len(labels) <= MAX_COPIED_ELEMENTS or len(labels) > MAX_COLUMNAR_WIDTH
            )
            if not labels or (not needs_columns and is_numeric_frame(X, is_small)):
                return None
            check_unique_labels(labels)
            row_count, series = len(X), get_series(X)
        elif not needs_columns or is_dask(X) or is_instance_of(X, "polars", "LazyFrame"):
            return None
        elif is_scipy_sparse(X):
            if (
                (encoding and encoding.levels)
                or np.size(self.categorical_features) * (self.categorical_features is not None)
                or np.isnan(X.tocoo().data).any()
            ):
                raise ValueError(
                    "categorical_features and handle_missing='impute' do not apply to a sparse X. "
                    "Pass a data frame or a dense array."
                )
            return None
        else:
            X = X if isinstance(X, np.ndarray) else np.array(X, dtype=object)
            if X.ndim != 2 or not X.shape[1]:
                return None
            row_count, series = len(X), list((X if np.ma.isMaskedArray(X) else np.asarray(X)).T)
        schema = create_schema(len(series), labels)
        categorical = set(encoding.levels) if encoding else self._find_categorical_indices(schema)
        names = map(format_name, schema.column_labels or range(len(series)))
        columns = [
            read_column(data, name, j in categorical)
            for j, (data, name) in enumerate(zip(series, names, strict=True))
        ]
        return Table(columns, row_count, schema)

    def _find_categorical_indices(self, schema: FeatureSchema) -> set[int]:
        features, count = self.categorical_features, schema.column_count
        if features is None:
            return set()
        items = (
            [features] if isinstance(features, str) or not np.iterable(features) else list(features)
        )
        if len(items) == count and all(isinstance(item, bool | np.bool_) for item in items):
            return set(np.flatnonzero(items).tolist())
        labels, indices = list(schema.column_labels or ()), set()
        for item in items:
            if item in labels:
                indices.add(labels.index(item))
            elif (
                isinstance(item, int | np.integer)
                and type(item) is not bool
                and -count <= item < count
            ):
                indices.add(int(item) % count)
            else:
                raise_invalid_parameter(
                    "categorical_features", "names or indices of columns of X", item
                )
        return indices


def attach_targets(table: Table, X: Data, y: Data, weights: Data, is_partial: bool) -> Dataset:
    return validate_rows(
        _create_empty_dataset(table), X, y, weights, is_partial, _measure_integers(table)
    )


def _create_empty_dataset(table: Table) -> Dataset:
    return Dataset(
        ColumnarMatrix((), (), table.row_count, 0), None, None, table.row_count, table.schema
    )


def _read_records(X: Data, schema: FeatureSchema) -> Table | None:
    """Read one dict or a list of dicts, whose keys are matched by name."""
    is_record = isinstance(X, Mapping) and not (hasattr(X, "dims") or is_scipy_sparse(X))
    records = [X] if is_record else X
    if not (isinstance(records, list | tuple) and records and isinstance(records[0], Mapping)):
        return None
    if schema.column_labels is None:
        raise ValueError("X is a dict, but the model was fitted on columns without names.")
    categorical, columns = schema.encoding.levels if schema.encoding else {}, []
    for j, label in enumerate(schema.column_labels):
        values = np.empty(len(records), object)
        for i, record in enumerate(records):
            if label not in record:
                raise ValueError(
                    f"Row {i} of X lacks the column {label!r}. Use None for a missing value."
                )
            values[i] = record[label]
        columns.append(read_column(values, format_name(label), j in categorical))
    return Table(columns, len(records), FeatureSchema(*schema[:3]))


def _measure_integers(table: Table) -> IntegerRanges:
    ranges: IntegerRanges = {}
    for j, column in enumerate(table.columns):
        first = column.segments[0] if isinstance(column, NumericColumn) else None
        if first is None or column.kind != "number" or first.dtype.kind not in "iu":
            continue
        if len(first) and abs(int(first[0])) >= LARGE_INTEGER and isinstance(column, NumericColumn):
            values = column.concatenate()[:, None]
            for extent in measure_integer_ranges(values, values.astype(float), "X").values():
                ranges[f"X {table.schema.format_column(j)}"] = extent
    return ranges
