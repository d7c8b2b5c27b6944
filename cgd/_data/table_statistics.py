"""The levels and the means of a table's columns, which determine its encoding."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

from cgd._data.ambiguity import check_spellings, check_text_column, create_empty_column_error
from cgd._data.columnar import count_codes
from cgd._data.columns import LabelColumn, NumericColumn
from cgd._data.encoding import Encoding, Imputation, Levels, sort_labels
from cgd._data.schema import FeatureSchema
from cgd._data.table import Table, get_encoding, has_no_values
from cgd._types import Array


class TableStatistics(NamedTuple):
    """Mergeable, so that the partitions of a Dask frame share one encoding."""

    encoding: Encoding
    text_counts: dict[int, Levels]  # the row counts of each text column's labels
    missing_weights: dict[int, float]  # of the columns that have no value, and so no known kind
    names: list[str]

    def merge(self, other: TableStatistics) -> TableStatistics:
        counts = self.text_counts | other.text_counts
        for j in self.text_counts.keys() & other.text_counts.keys():
            counts[j] = self.text_counts[j].merge(other.text_counts[j])
        encoding, missing = self.encoding.merge(other.encoding, self.names), {}
        for j in self.missing_weights | other.missing_weights:
            weight = self.missing_weights.get(j, 0) + other.missing_weights.get(j, 0)
            if j in encoding.levels:
                encoding.levels[j] = encoding.levels[j].merge(
                    Levels([None], np.array([weight]), None)
                )
            elif encoding.kinds[j] == "null":
                missing[j] = weight
        return TableStatistics(encoding, counts, missing, self.names)

    def resolve_encoding(
        self, previous: FeatureSchema | None, has_all_rows: bool, listed: Container[int] = ()
    ) -> Encoding:
        """Extend the `previous` encoding, or else check these rows for ambiguous columns.

        The `listed` columns may have any spelling.
        """
        if previous is not None:
            previous_statistics = TableStatistics(get_encoding(previous), {}, {}, self.names)
            merged = previous_statistics.merge(self).encoding
            for j, levels in previous_statistics.encoding.levels.items():
                if len(merged.levels[j].labels) > len(levels.labels) and j not in listed:
                    check_spellings(self.names[j], merged.levels[j].labels, levels.labels)
            return _freeze_imputations(previous_statistics.encoding, merged, self.names)
        for j, (labels, counts, _) in self.text_counts.items():
            check_text_column(self.names[j], labels, counts, has_all_rows)
        for j in self.missing_weights if has_all_rows else ():
            raise create_empty_column_error(self.names[j])
        return self.encoding


def measure_table(table: Table, weights: Array | None, imputes: bool) -> TableStatistics:
    kinds, levels, imputations, text_counts = [], {}, {}, {}
    missing: dict[int, float] = {}
    total = table.row_count if weights is None else float(weights.sum())
    for j, column in enumerate(table.columns):
        kinds.append(str(column.kind))
        if isinstance(column, LabelColumn):
            levels[j] = _count_levels(column, weights)
            if column.is_text:
                text_counts[j] = levels[j] if weights is None else _count_levels(column, None)
            continue
        if not total or has_no_values(column):
            kinds[j] = "null"
            missing |= {j: total} if total else {}
        if imputes:
            imputations[j] = _measure_imputation(column, weights)
    return TableStatistics(
        Encoding(kinds, levels, imputations), text_counts, missing, table.format_names()
    )


def _count_levels(column: LabelColumn, weights: Array | None) -> Levels:
    totals = np.roll(count_codes(column.codes, len(column.labels), weights), -1)
    indices, labels = np.flatnonzero(totals), [*column.labels, None]
    declared = column.labels if column.has_order else None
    if declared is not None:
        return Levels([labels[i] for i in indices.tolist()], totals[indices], declared)
    positions = {labels[i]: i for i in indices.tolist()}
    labels = sort_labels(list(positions), None)
    return Levels(labels, totals[[positions[label] for label in labels]], None)


@np.errstate(all="ignore")
def _measure_imputation(column: NumericColumn, weights: Array | None) -> Imputation:
    result = Imputation(0.0, 0.0, False)
    for start, block in column.iterate_blocks():
        block_weights = (
            np.ones(len(block)) if weights is None else weights[start : start + len(block)]
        )
        is_finite = np.isfinite(block)  # infinity is reported by the first pass
        weight = float(block_weights.sum(where=is_finite, dtype=float))
        values = np.where(is_finite, block, 0)
        mean = float(np.einsum("i,i", values, block_weights)) / (weight or 1)
        result = result.merge(Imputation(mean, weight, bool(block_weights[np.isnan(block)].any())))
    return result


def _freeze_imputations(previous: Encoding, merged: Encoding, names: list[str]) -> Encoding:
    """Earlier rows were trained with a column's imputed value, so it cannot change afterwards."""
    for j, kind in enumerate(previous.kinds):
        if j in merged.levels and j not in previous.levels:
            raise ValueError(
                f"{names[j]} holds labels, but had no values in the first call, which took it as "
                "numeric. List it in categorical_features."
            )
        if (
            (imputation := previous.imputations.get(j))
            and imputation.has_indicator
            and kind != "label"
        ):
            merged.imputations[j] = merged.imputations[j]._replace(mean=imputation.mean)
    return merged
