"""The columns of a dataset, and the checks of new data against those of a fitted model."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from cgd._data.encoding import Encoding
from cgd._data.integer_ranges import IntegerRanges, check_integer_ranges, merge_integer_ranges
from cgd._exceptions import emit_warning
from cgd._types import Labels

MAX_LISTED_LABELS = 5


class FeatureSchema(NamedTuple):
    """Labels are built-in values, which load from a pickle without pandas."""

    column_count: int
    column_labels: Labels = None
    has_feature_names: bool = False  # as in scikit-learn, if all the original labels are text
    target_shape: tuple[int, ...] = ()  # of one row of y
    target_labels: Labels = None
    integer_ranges: IntegerRanges | None = None
    encoding: Encoding | None = None  # None if the model's columns are those of the table

    def format_column(self, index: int) -> str:
        """Name the table's column from which a numeric column of the model comes."""
        indices = self.encoding.numeric_indices if self.encoding else ()
        return format_column(
            indices[index] if index < len(indices) else min(index, self.column_count - 1),
            self.column_labels,
        )

    def get_input_names(self) -> list[str]:
        return self.feature_names or [f"x{j}" for j in range(self.column_count)]

    def format_term_names(
        self, names: list[str] | None = None, expand: Callable[[list[str]], list[str]] = list
    ) -> list[str]:
        """Name each entry of `coef_`. `expand` turns the numeric columns' names into the terms'."""
        names = names or self.get_input_names()
        if (encoding := self.encoding) is None:
            return expand(names)
        terms = expand([names[j] for j in encoding.numeric_indices] or [""])
        terms += encoding.format_level_names(names)
        return [terms[j] for j in encoding.get_public_order(len(terms)).tolist()]

    @property
    def level_count(self) -> int:
        return self.encoding.level_count if self.encoding else 0

    @property
    def feature_names(self) -> list[str] | None:
        return list(map(str, self.column_labels or ())) if self.has_feature_names else None

    def check_features(self, other: FeatureSchema, owner: str, warns: bool = True) -> None:
        """Raise unless `other` has the fitted columns, in the fitted order if both have labels."""
        if self.column_labels is not None and other.column_labels != self.column_labels:
            if other.column_labels is not None:
                _check_column_labels(list(other.column_labels), list(self.column_labels))
            if warns and self.has_feature_names and not other.has_feature_names:
                emit_warning(
                    f"X does not have valid feature names, but {owner} was fitted with "
                    "feature names"
                )
        if other.column_count != self.column_count:
            raise ValueError(
                f"X has {other.column_count} features, but {owner} is expecting "
                f"{self.column_count} features as input."
            )

    def check_targets(self, output_count: int, labels: Labels, owner: str) -> None:
        expected, expected_count = self.target_labels, sum(self.target_shape) or 1
        if labels and expected and labels != expected and set(labels) == set(expected):
            raise ValueError(
                f"The columns of y must be in the same order as in fit, {expected}, not {labels}."
            )
        if output_count != expected_count:
            raise ValueError(
                f"y has {output_count} outputs, but {owner} was fitted with {expected_count}."
            )

    def merge(self, other: FeatureSchema, owner: str) -> FeatureSchema:
        """Return the schema after training on more rows, which have the schema `other`."""
        self.check_features(other, owner)
        self.check_targets(sum(other.target_shape) or 1, other.target_labels, owner)
        schema = self._replace(encoding=other.encoding) if other.encoding else self
        if not other.integer_ranges:
            return schema
        ranges = merge_integer_ranges(self.integer_ranges or {}, other.integer_ranges)
        check_integer_ranges(ranges)
        return schema._replace(integer_ranges=ranges)


def format_column(column: int, labels: Labels) -> str:
    if labels is None or (type(labels[column]) is int and labels[column] == column):
        return f"column {column}"
    return f"column {column} ({labels[column]!r})"


def _encode_label(label: object) -> Hashable:
    if isinstance(label, np.number | np.bool_):
        label = label.item()
    if isinstance(label, tuple):
        return tuple(map(_encode_label, label))
    return label if type(label) in (int, float, bool) and label == label else str(label)


def encode_labels(labels: Labels) -> Labels:
    if labels is None or set(map(type, labels)) <= {str, int}:
        return labels
    return list(map(_encode_label, labels))


def check_unique_labels(labels: Labels) -> None:
    if labels is not None and len(set(labels)) < len(labels):
        duplicates = [label for label, count in Counter(labels).items() if count > 1]
        raise ValueError(
            f"X has duplicate column labels: {duplicates[:MAX_LISTED_LABELS]}. Give each column a "
            "unique label."
        )


def _check_column_labels(actual: list[Hashable], expected: list[Hashable]) -> None:
    # The default labels 0..d-1 are positions, so they conflict only with labels that they share.
    has_default_labels = any(labels == list(range(len(labels))) for labels in (actual, expected))
    if has_default_labels and set(actual).isdisjoint(expected):
        return
    unseen, missing = set(actual) - set(expected), set(expected) - set(actual)
    lines = ["The feature names should match those that were passed during fit."]
    headings = "unseen at fit time", "seen at fit time, yet now missing"
    for heading, labels in zip(headings, (unseen, missing), strict=True):
        items = sorted(f"- {label}" for label in labels)[:MAX_LISTED_LABELS]
        lines += [f"Feature names {heading}:", *items] * bool(labels)
    if not unseen and not missing:
        lines.append("Feature names must be in the same order as they were in fit.")
    raise ValueError("\n".join(lines) + "\n")
