"""From a table and an encoding to the matrix of a dataset."""

import numpy as np

from cgd._data.columnar import CodedColumn, ColumnarMatrix, count_codes
from cgd._data.columns import LabelColumn, NumericColumn
from cgd._data.dataset import Dataset
from cgd._data.encoding import Encoding, create_kind_error
from cgd._data.matrix import DenseMatrix, Matrix
from cgd._data.precision import get_dtype_epsilon
from cgd._data.schema import MAX_LISTED_LABELS
from cgd._data.table import Table, has_no_values
from cgd._exceptions import emit_warning, format_list
from cgd._types import EPS, Array


def encode_table(
    table: Table, dataset: Dataset, encoding: Encoding, handle_unknown: str | None = None
) -> Dataset:
    """`handle_unknown` is for predictions, where unknown levels get a column for each input."""
    columns, numeric, coded, has_unknown = table.columns, [], [], False
    for j in encoding.numeric_indices:
        column = _check_kind(table, j, encoding.kinds[j])
        imputation = encoding.imputations.get(j)
        numeric.append(column._replace(fill_value=imputation.mean) if imputation else column)
    for i, (j, start, size, is_complete) in enumerate(encoding.groups):
        if not is_complete:
            codes = np.zeros(table.row_count, np.int8)
            for offset, block in _check_kind(table, j, encoding.kinds[j]).iterate_blocks():
                codes[offset : offset + len(block)] = np.isnan(block)
            coded.append(CodedColumn(codes, np.array([-1, -1, start], np.int32), start, 1))
            continue
        labeled = columns[j]
        if not isinstance(labeled, LabelColumn):  # a partition without values has no kind
            labeled = LabelColumn(np.full(table.row_count, -1, np.int8), [])
        codes, lookup = labeled.codes, _look_up_labels(labeled, encoding, j, start)
        if handle_unknown and _report_unknown(table, j, labeled, lookup, handle_unknown):
            lookup[lookup < 0], has_unknown = encoding.level_count + i, True
        coded.append(CodedColumn(codes, lookup, start, size))
    numeric = numeric or [NumericColumn((np.broadcast_to(0.0, table.row_count),))]
    level_count = encoding.level_count + has_unknown * len(encoding.levels)
    X: Matrix = ColumnarMatrix(numeric, coded, table.row_count, level_count)
    has_only_numbers = set(encoding.kinds) <= {"number", "null"}
    is_plain = has_only_numbers and not (encoding.levels or encoding.imputations)
    schema = dataset.schema._replace(encoding=None if is_plain else encoding)
    epsilon = np.array([get_dtype_epsilon(column.get_source_dtype()) for column in numeric])
    if is_plain and (epsilon == np.finfo(np.float32).eps).all():  # to train in float32
        X = DenseMatrix(np.array([column.concatenate() for column in numeric]).T)
        return dataset._replace(X=X, schema=schema)
    rounding_epsilon = epsilon if epsilon.max() > EPS else None
    return dataset._replace(X=X, schema=schema, rounding_epsilon=rounding_epsilon)


def _report_unknown(
    table: Table, j: int, column: LabelColumn, lookup: Array, handle_unknown: str
) -> bool:
    """Return whether any row has a level without training rows."""
    if lookup[1:].min(initial=0) >= 0 and (lookup[0] >= 0 or column.codes.min(initial=0) >= 0):
        return False
    is_unknown = (lookup < 0) & (count_codes(column.codes, len(column.labels), None) > 0)
    labels = [column.labels[i - 1] if i else None for i in np.flatnonzero(is_unknown)]
    if labels and handle_unknown != "ignore":
        listed = format_list(
            labels, lambda a: "a missing label" if a is None else repr(a), MAX_LISTED_LABELS
        )
        message = f"{table.format_names()[j]} has levels with no training rows: {listed}."
        if handle_unknown == "error":
            raise ValueError(f"{message} Pass handle_unknown='warn' to predict them.")
        emit_warning(f"{message} They get the weighted mean of the levels' effects.")
    return bool(labels)


def _check_kind(table: Table, j: int, expected: str) -> NumericColumn:
    column = table.columns[j]
    if isinstance(column, LabelColumn):
        if column.codes.max(initial=-1) < 0:
            return NumericColumn((np.broadcast_to(np.nan, table.row_count),))
    elif column.kind == expected or expected == "null" or has_no_values(column):
        return column
    raise create_kind_error(
        table.format_names()[j], column.kind, "number" if expected == "null" else expected
    )


def _look_up_labels(column: LabelColumn, encoding: Encoding, j: int, start: int) -> Array:
    """Return the level column of the missing label, and then of each label, with -1 for none."""
    if column.labels == encoding.levels[j].labels:
        return np.append(-1, np.arange(start, start + len(column.labels))).astype(np.int32)
    find_index = encoding.level_indices[j].get
    lookup = np.full(len(column.labels) + 1, -1, np.int32)
    codes = (
        range(len(column.labels))
        if len(column.labels) <= len(column.codes)
        else np.unique(column.codes).tolist()
    )
    lookup[np.array(codes, np.intp) + 1] = [find_index(column.labels[code], -1) for code in codes]
    lookup[0] = find_index(None, -1)
    return lookup
