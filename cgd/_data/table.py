"""A table's columns, after they are read and before they are encoded."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from cgd._data.columns import Column, NumericColumn
from cgd._data.encoding import Encoding
from cgd._data.schema import FeatureSchema


class Table(NamedTuple):
    columns: list[Column]
    row_count: int
    schema: FeatureSchema

    def format_names(self) -> list[str]:
        labels = self.schema.column_labels or range(self.schema.column_count)
        return [format_name(label) for label in labels]


def format_name(label: Hashable) -> str:
    return f"Column {label!r} of X"


def get_encoding(schema: FeatureSchema) -> Encoding:
    return schema.encoding or Encoding(["number"] * schema.column_count, {}, {})


def has_no_values(column: NumericColumn) -> bool:
    first = column.segments[0]
    if len(first) and (first.dtype.kind != "f" or not math.isnan(first[0])):
        return False
    return all(np.isnan(block).all() for _, block in column.iterate_blocks())
