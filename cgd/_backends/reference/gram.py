"""The design matrix, its Gram matrix, and residuals in double-double arithmetic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cgd._backends.reference.linear import evaluate_linear
from cgd._data.basis import Basis
from cgd._data.dataset import Dataset
from cgd._types import Array

BLOCK_ELEMENTS = 1 << 18


def _split_blocks(dataset: Dataset, basis: Basis) -> Iterator[Dataset]:
    step = max(64, BLOCK_ELEMENTS // basis.width)
    starts = range(0, max(1, dataset.row_count), step)
    return (dataset.take_rows(slice(start, start + step)) for start in starts)


def _compute_terms(dataset: Dataset, basis: Basis, number: Callable[..., Any] = np.asarray) -> Any:
    X, monomials, d = dataset.X.to_dense().astype(np.float64), basis.monomials, dataset.column_count
    scale = np.ones(d) * basis.input_scale
    terms = [(number(X[:, j]) + number(-basis.center[j])) * number(scale[j]) for j in range(d)]
    for j in range(d, monomials.count):
        terms.append(terms[monomials.parents[j]] * terms[monomials.factors[j]])
    return terms


@np.errstate(all="ignore")
def compute_design(dataset: Dataset, basis: Basis) -> Array:
    targets: Array | list[Array] = (
        [] if dataset.y is None else (dataset.y - basis.center[dataset.column_count :]).T
    )
    columns = [*_compute_terms(dataset, basis), *targets, np.ones(dataset.row_count)]
    return (np.array(columns) * np.sqrt(dataset.get_weights())).T


@np.errstate(all="ignore")
def compute_gram(
    dataset: Dataset,
    basis: Basis,
    offsets: Array | None = None,
    cholesky_factor: Array | None = None,
) -> Array:
    total: Any = 0
    for block in _split_blocks(dataset, basis):
        D, R = compute_design(block, basis), cholesky_factor
        if offsets is not None:
            D[:, : len(offsets)] -= D[:, -1:] * offsets
        if R is not None:
            for j in range(len(R)):
                D[:, j] = (D[:, j] - D[:, :j] @ R[:j, j]) / R[j, j]
        total = total + D.T @ D
    return total


@np.errstate(all="ignore")
def predict_terms(dataset: Dataset, basis: Basis, coefficients: Array) -> tuple[Array, bool]:
    blocks = (np.array(_compute_terms(block, basis)).T for block in _split_blocks(dataset, basis))
    h = np.vstack([evaluate_linear(terms, coefficients) for terms in blocks])
    return h, bool(np.isfinite(h).all())


@dataclass
class DoubleDouble:
    """The unevaluated sum high + low, which holds about 32 digits."""

    high: Any
    low: Any = 0.0

    def __add__(self, other: DoubleDouble) -> DoubleDouble:
        high = self.high + other.high
        part = high - self.high
        low = (self.high - (high - part)) + (other.high - part) + self.low + other.low
        return DoubleDouble(high + low, low - ((high + low) - high))

    def __mul__(self, other: DoubleDouble) -> DoubleDouble:
        (a, b), (c, d) = _split_significand(self.high), _split_significand(other.high)
        high = self.high * other.high
        error = (a * c - high) + a * d + b * c + b * d
        return DoubleDouble(high, error + self.high * other.low + self.low * other.high)

    def sum_pairwise(self) -> DoubleDouble:
        """Sum over the last of two axes."""
        value = self
        while value.high.shape[-1] > 1:
            padding = [(0, 0), (0, value.high.shape[-1] % 2)]
            high, low = np.pad(value.high, padding), np.pad(value.low, padding)
            even, odd = (DoubleDouble(high[:, i::2], low[:, i::2]) for i in (0, 1))
            value = even + odd
        return value


def _split_significand(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def compute_compensated_gradient(
    dataset: Dataset, basis: Basis, high: Array, low: Array
) -> tuple[Array, Array]:
    squares, sums = np.zeros(len(high)), [DoubleDouble(0.0)] * high.shape[1]
    for block in _split_blocks(dataset, basis):
        terms = [
            *_compute_terms(block, basis, DoubleDouble),
            DoubleDouble(np.ones(block.row_count)),
        ]
        r = DoubleDouble(0.0)
        if block.y is not None:
            center = basis.center[dataset.column_count :, None]
            r = DoubleDouble(block.y.T.astype(np.float64)) + DoubleDouble(-center)
        for j, term in enumerate(terms):
            r = r + DoubleDouble(-high[:, j, None], -low[:, j, None]) * term
        sr = r * DoubleDouble(block.get_weights())
        squares += (sr.high * r.high).sum(axis=1)
        sums = [total + (sr * t).sum_pairwise() for total, t in zip(sums, terms, strict=True)]
    return squares, np.hstack([total.high for total in sums])


@np.errstate(all="ignore")
def apply_row_operations(
    high: Array, low: Array, row_operations: Array, multipliers: Array
) -> None:
    for i, j, k in row_operations:
        product = DoubleDouble(high[j], low[j]) * DoubleDouble(multipliers[k])
        row = DoubleDouble(high[i], low[i]) + product
        high[i], low[i] = row.high, row.low


def compute_packed_gram(dataset: Dataset, basis: Basis) -> Array | None:
    return compute_gram(dataset, basis)[np.tri(basis.width, dtype=bool)]
