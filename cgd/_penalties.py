"""Penalties on coefficients of shape (output_count, column_count + 1). The intercept has none."""

from typing import NamedTuple

import numpy as np

from cgd._linalg import compute_row_dots
from cgd._types import Array

type ColumnStatistics = tuple[Array, Array, Array]  # mean, variance and nonzero fraction


class Penalty(NamedTuple):
    """(l2 / 2) Σ (scale * coef)² + l1 Σ |scale * coef|, for coef ≥ 0 if `is_positive`."""

    l2: float
    squared_scales: Array | float = 1.0
    l1: float = 0.0
    is_positive: bool = False

    @property
    def is_smooth(self) -> bool:
        return not (self.l1 or self.is_positive)

    @property
    def is_present(self) -> bool:
        return bool(self.l2 or self.l1 or self.is_positive)

    @property
    def column_strengths(self) -> Array | float:
        return self.l2 * self.squared_scales

    @property
    def column_thresholds(self) -> Array | float:
        return self.l1 * self.squared_scales**0.5

    def multiply(self, factor: float) -> Penalty:
        return self._replace(l2=self.l2 * factor, l1=self.l1 * factor)

    def take_columns(self, indices: Array) -> Penalty:
        scales = self.squared_scales
        return self if isinstance(scales, float) else self._replace(squared_scales=scales[indices])

    def project(self, coefficients: Array) -> Array:
        """Return the nearest coefficients that are allowed."""
        if not self.is_positive:
            return coefficients
        return np.hstack([coefficients[:, :-1].clip(0), coefficients[:, -1:]])

    def measure_slopes(self, negative_gradient: Array) -> Array:
        """Return each column's steepest descent from 0 in an allowed direction, without `l1`."""
        slopes = negative_gradient if self.is_positive else np.abs(negative_gradient)
        return slopes[0] if len(slopes) == 1 else slopes.max(axis=0)

    def compute_max_l1(self, negative_gradient: Array) -> float:
        """Return the smallest `l1` at which the coefficients of these columns stay 0."""
        scales, slopes = self.squared_scales**0.5, self.measure_slopes(negative_gradient)
        if isinstance(scales, float):
            return float(slopes.max(initial=0)) / scales
        return float(np.divide(slopes, scales, out=0 * slopes, where=scales > 0).max(initial=0))

    def compute_l1_change(self, coefficients: Array, step: Array) -> float:
        coef = coefficients[:, :-1]
        return float(np.sum((np.abs(coef + step[:, :-1]) - np.abs(coef)) * self.column_thresholds))

    def compute_values(self, coefficients: Array) -> Array:
        """Return the penalty of each output."""
        coef = coefficients[:, :-1]
        scaled = coef if isinstance(self.squared_scales, float) else coef * self.squared_scales
        values = self.l2 / 2 * compute_row_dots(scaled, coef)
        return values + (np.abs(coef) * self.column_thresholds).sum(axis=1) if self.l1 else values

    def compute_total(self, coefficients: Array) -> float:
        if not (self.l2 or self.l1):
            return 0.0
        return float(self.compute_values(coefficients.astype(float, copy=False)).sum())

    def subtract_gradient(self, negative_gradient: Array, coefficients: Array) -> None:
        """Only the L2 part has one."""
        negative_gradient[:, :-1] -= self.column_strengths * coefficients[:, :-1]


class PenaltyOptions(NamedTuple):
    """An estimator's parameters, with None for "auto"."""

    l2: float | None
    standardize: bool | None = None
    l1: float = 0.0
    is_positive: bool = False
    is_path: bool = False  # whose strengths are chosen later

    @property
    def is_plain(self) -> bool:
        """Whether it is at most an L2 penalty on raw coefficients."""
        return not (self.l1 or self.is_positive or self.needs_scales)

    @property
    def needs_scales(self) -> bool:
        is_automatic = self.l2 is None or self.is_path
        is_scaled = is_automatic if self.standardize is None else self.standardize
        return is_scaled and bool(is_automatic or self.l2 or self.l1)

    def resolve(
        self, row_count: int, statistics: ColumnStatistics | None, level_count: int
    ) -> Penalty:
        """`statistics` are of the numeric columns. The levels that follow them are never scaled."""
        l2 = 1 / row_count if self.l2 is None else self.l2
        if statistics is None or not self.needs_scales:
            return Penalty(l2, 1.0, self.l1, self.is_positive)
        mean, squares, nonzero_fraction = statistics
        if self.standardize is None:
            is_rare = (nonzero_fraction < 0.5 - 1e-12) & (nonzero_fraction > 0)
            squares = np.divide(
                squares + mean**2, nonzero_fraction, out=squares.copy(), where=is_rare
            )
        squares = np.where((squares == 0) & (mean == 0), 1.0, squares)  # its coefficient is 0
        return Penalty(l2, np.append(squares, np.ones(level_count)), self.l1, self.is_positive)
