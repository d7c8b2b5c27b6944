"""How a table's columns become a model's: levels, units of time and imputed values.

A model's columns are the numeric ones, the levels of each categorical one, and the indicators of
missing values. Users see them in the order of the table.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cgd._types import Array


class Levels(NamedTuple):
    """Of one categorical column: those with rows of positive weight."""

    labels: list[Hashable]  # None, for a missing label, is last
    weights: Array
    declared: list[Hashable] | None  # the order that the source gives, with unused labels

    def merge(self, other: Levels) -> Levels:
        if self.labels == other.labels and self.declared == other.declared:
            return self._replace(weights=self.weights + other.weights)
        weights = dict(zip(self.labels, self.weights.tolist(), strict=True))
        for label, weight in zip(other.labels, other.weights.tolist(), strict=True):
            weights[label] = weights.get(label, 0) + weight
        declared = None
        for first, second in (self, other), (other, self):
            if first.declared is not None and _is_subsequence(second, first.declared):
                declared = first.declared
        labels = sort_labels(list(weights), declared)
        return Levels(labels, np.array([weights[label] for label in labels]), declared)


def _is_subsequence(levels: Levels, order: list[Hashable]) -> bool:
    labels = [label for label in levels.labels if label is not None]
    remaining = iter(order)
    return (levels.declared is not None or not labels) and all(a in remaining for a in labels)


def sort_labels(labels: list[Hashable], declared: list[Hashable] | None) -> list[Hashable]:
    present = set(labels)
    if declared is None:
        declared = [label for label in labels if label is not None]
        try:
            declared.sort()  # type: ignore[call-arg]
        except TypeError:
            declared.sort(key=lambda label: (type(label).__name__, str(label)))
    return [label for label in [*declared, None] if label in present]


class Imputation(NamedTuple):
    """Of one numeric column."""

    mean: float
    weight: float  # of the values that are present
    has_indicator: bool

    def merge(self, other: Imputation) -> Imputation:
        weight = self.weight + other.weight
        mean = self.mean + (other.mean - self.mean) * (other.weight / (weight or 1))
        return Imputation(mean, weight, self.has_indicator or other.has_indicator)


class LevelGroup(NamedTuple):
    """The level columns of one categorical column, or one indicator."""

    column_index: int  # in the table
    start: int  # counted from the first level column
    size: int
    is_complete: bool  # every row has one of these levels


@dataclass(frozen=True, eq=False)
class Encoding:
    kinds: list[str]  # of each column of the table
    levels: dict[int, Levels]  # by column index
    imputations: dict[int, Imputation]

    @functools.cached_property
    def numeric_indices(self) -> list[int]:
        return [j for j in range(len(self.kinds)) if j not in self.levels]

    @property
    def numeric_count(self) -> int:
        """A table without numeric columns gets one of zeros, which users never see."""
        return len(self.numeric_indices) or 1

    @functools.cached_property
    def groups(self) -> list[LevelGroup]:
        sizes = [(j, len(levels.labels), True) for j, levels in self.levels.items()]
        sizes += [
            (j, 1, False) for j, imputation in self.imputations.items() if imputation.has_indicator
        ]
        starts = itertools.accumulate((size for _, size, _ in sizes), initial=0)
        return [LevelGroup(j, i, n, c) for i, (j, n, c) in zip(starts, sizes, strict=False)]

    @functools.cached_property
    def level_count(self) -> int:
        return sum(group.size for group in self.groups)

    @functools.cached_property
    def level_indices(self) -> dict[int, dict[Hashable, int]]:
        """For each categorical column, the level column of each label."""
        return {
            j: dict(zip(self.levels[j].labels, itertools.count(start)))
            for j, start, _, is_complete in self.groups
            if is_complete
        }

    def merge(self, other: Encoding, names: Sequence[str]) -> Encoding:
        kinds = []
        for name, kind, other_kind in zip(names, self.kinds, other.kinds, strict=True):
            if kind != other_kind and "null" not in (kind, other_kind):
                raise create_kind_error(name, other_kind, kind)
            kinds.append(other_kind if kind == "null" else kind)
        levels, imputations = {}, {}
        for j, kind in enumerate(kinds):
            if kind == "label":
                levels[j] = self._get_levels(j).merge(other._get_levels(j))
            elif j in self.imputations or j in other.imputations:
                a, b = (e.imputations.get(j, Imputation(0, 0, False)) for e in (self, other))
                imputations[j] = a.merge(b)
        return Encoding(kinds, levels, imputations)

    def _get_levels(self, column_index: int) -> Levels:
        """A column with no values has only the missing level, whose weight is not known."""
        return self.levels.get(column_index) or Levels([], np.zeros(0), None)

    def map_levels(self, previous: Encoding) -> Array:
        """Return the level column, in this encoding, of each level column of a `previous` one."""
        starts = {group.column_index: group.start for group in self.groups}
        indices: list[int] = []
        for j, _, _, is_complete in previous.groups:
            lookup = self.level_indices[j] if is_complete else {}
            indices += (
                map(lookup.__getitem__, previous.levels[j].labels) if is_complete else [starts[j]]
            )
        return np.array(indices, np.intp)

    def get_public_order(self, column_count: int) -> Array:
        """Return the model's column for each entry of `coef_`. Products come after the inputs."""
        term_count, groups = column_count - self.level_count, self.groups
        ranges = {j: range(i, i + 1) for i, j in enumerate(self.numeric_indices)}
        ranges |= {
            g[0]: range(term_count + g.start, term_count + g.start + g.size)
            for g in groups
            if g.is_complete
        }
        parts = [ranges[j] for j in range(len(self.kinds))]
        parts.append(range(self.numeric_count, term_count if self.numeric_indices else 0))
        parts.append(range(column_count - sum(not g.is_complete for g in groups), column_count))
        return np.concatenate([np.arange(part.start, part.stop) for part in parts])

    def format_level_names(self, names: Sequence[str]) -> list[str]:
        result = []
        for j, _, _, is_complete in self.groups:
            labels = self.levels[j].labels if is_complete else [None]
            missing = "<missing>" if "missing" in labels else "missing"
            result += [f"{names[j]}={missing if label is None else label}" for label in labels]
        return result

    def get_references(self, fit_intercept: bool) -> list[int]:
        """Return the level columns whose coefficient is 0 by definition, without a penalty."""
        return [group.start for group in self.groups if group.is_complete][not fit_intercept :]

    def average_levels(self, values: Array, power: int = 1) -> Array:
        """Average the last axis over each categorical column's levels, by their weights."""
        means = np.zeros((*values.shape[:-1], len(self.levels)))
        for i, (levels, group) in enumerate(zip(self.levels.values(), self.groups, strict=False)):
            fractions = (levels.weights / levels.weights.sum()) ** power
            means[..., i] = values[..., group.start : group.start + group.size] @ fractions
        return means

    def normalize_effects(
        self, coefficients: Array, fit_intercept: bool, is_penalized: bool
    ) -> None:
        """Change rows of [terms, levels, intercept] in place, without changing their predictions.

        Without a penalty, first levels become 0. With one, each column's levels sum to 0.
        """
        effects = coefficients[:, coefficients.shape[1] - 1 - self.level_count : -1]
        groups = [group for group in self.groups if group.is_complete]
        for _, start, size, _ in groups if fit_intercept or not is_penalized else ():
            block = effects[:, start : start + size]
            shift = block.mean(axis=1) if is_penalized else block[:, 0].copy()
            block -= shift[:, None]
            coefficients[:, -1] += shift
        if groups and not fit_intercept:
            effects[:, : groups[0].size] += coefficients[:, -1:]
            coefficients[:, -1] = 0


KIND_NAMES = {"number": "numbers", "time": "dates", "duration": "durations", "label": "labels"}


def create_kind_error(name: str, actual: str, expected: str) -> ValueError:
    return ValueError(
        f"{name} holds {KIND_NAMES[actual]}, but held {KIND_NAMES[expected]} in the training data."
    )
