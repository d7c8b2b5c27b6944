"""The terms that a polynomial model is linear in: products of centered, scaled inputs."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cgd._data.dataset import Dataset
from cgd._types import Array
from cgd._validation import raise_invalid_parameter, validate_boolean, validate_integer

MAX_DEGREE = 50
MAX_TERMS = 100_000
LINEAR_CENTER_SAMPLE_ROWS = 31
POLYNOMIAL_CENTER_SAMPLE_ROWS = 1023
SCALE_SAMPLE_ROWS = 255


@dataclass(frozen=True, eq=False)
class Monomials:
    """In the order of scikit-learn's PolynomialFeatures: the inputs, then products by degree."""

    column_count: int
    degree: int
    interaction_only: bool
    count: int
    inputs: Array  # (count, degree): each term's inputs, padded with `column_count`
    parents: Array  # term j is term parents[j] times input factors[j]
    factors: Array
    # A Taylor shift, which turns coefficients of the terms of u + a into those of the terms of u.
    # Each (i, j, k) adds a[k] times row j to row i. Row `count` is the constant.
    row_operations: Array

    def reduce_inputs(self, values: Array, ufunc: np.ufunc) -> Array:
        """Combine the `values`, shape (column_count,), of each term's inputs."""
        if self.degree == 1:
            return values
        return ufunc.reduce(np.append(values, [ufunc.identity])[self.inputs], axis=1)

    def format_names(self, input_names: list[str]) -> list[str]:
        def format_term(inputs: list[int]) -> str:
            runs = itertools.groupby(j for j in inputs if j < self.column_count)
            powers = ((input_names[j], len(list(run))) for j, run in runs)
            return " ".join(name + f"^{power}" * (power > 1) for name, power in powers)

        return list(map(format_term, self.inputs.tolist()))

    def __reduce__(self) -> tuple[Any, ...]:
        return create_monomials, (self.column_count, self.degree, self.interaction_only)


def validate_monomials(column_count: int, degree: object, interaction_only: object) -> Monomials:
    degree = validate_integer("degree", degree)
    interaction_only = validate_boolean("interaction_only", interaction_only)
    if degree == 1:
        return create_monomials(column_count)
    if degree > MAX_DEGREE:
        raise_invalid_parameter("degree", f"at most {MAX_DEGREE}", degree)
    orders = range(1, degree + 1)
    count = sum(math.comb(column_count + (g - 1) * (not interaction_only), g) for g in orders)
    if count > MAX_TERMS:
        raise ValueError(
            f"degree={degree} on {column_count} columns makes {count:,} terms; the limit is "
            f"{MAX_TERMS:,}. Lower the degree, use fewer columns, or try MLPRegressor."
        )
    return create_monomials(column_count, degree, interaction_only)


@functools.lru_cache(maxsize=4)
def create_monomials(d: int, degree: int = 1, interaction_only: bool = False) -> Monomials:
    columns = np.arange(d, dtype=np.int64)
    if degree == 1:
        operations = np.column_stack([np.full(d, d), columns, columns])
        return Monomials(d, 1, interaction_only, d, columns[:, None], columns, columns, operations)
    choose = itertools.combinations if interaction_only else itertools.combinations_with_replacement
    terms = [term for g in range(1, degree + 1) for term in choose(range(d), g)]
    indices = {term: j for j, term in enumerate([*terms, ()])}
    # Horner's scheme for each input: from the highest power down, stopping one sooner each sweep.
    shifts = sorted(
        (j, sweep, -term.count(j), indices[term[:i] + term[i + 1 :]], indices[term])
        for term in terms
        for j, i in ((j, term.index(j)) for j in set(term))
        for sweep in range(term.count(j))
    )
    inputs = np.array([term + (d,) * (degree - len(term)) for term in terms])
    parents = np.array([indices[term[:-1]] for term in terms], np.int64)
    factors = np.array([term[-1] for term in terms], np.int64)
    operations = np.array([(lower, higher, j) for j, _, _, lower, higher in shifts], np.int64)
    return Monomials(d, degree, interaction_only, len(terms), inputs, parents, factors, operations)


@dataclass(slots=True)
class Basis:
    monomials: Monomials
    center: Array  # of the inputs, then the targets
    scale: Array | None  # powers of two, so that scaling is exact; None for a linear model

    @property
    def width(self) -> int:
        """The design's column count: the terms, the targets and a column of ones."""
        return self.monomials.count + len(self.center) - self.monomials.column_count + 1

    @property
    def input_scale(self) -> Array | float:
        return 1.0 if self.scale is None else self.scale

    def shift_center(self, means: Array) -> Basis:
        """Add the `means` of [terms, y - center] to the center. Those of products are ignored."""
        d, p = self.monomials.column_count, self.monomials.count
        shifts = np.append(means[:d] / self.input_scale, means[p:])
        return Basis(self.monomials, self.center + shifts, self.scale)


def compute_power_of_two_scale(magnitudes: Array) -> Array:
    return np.ldexp(1.0, -np.frexp(magnitudes)[1].clip(-1000, 1000))


def choose_basis(dataset: Dataset, monomials: Monomials, is_centered: bool) -> Basis:
    dataset.X.canonicalize()
    is_linear = monomials.degree == 1
    if is_centered:
        sample_size = LINEAR_CENTER_SAMPLE_ROWS if is_linear else POLYNOMIAL_CENTER_SAMPLE_ROWS
        center = dataset.estimate_column_medians(sample_size)
    else:
        center = np.zeros(dataset.column_count + dataset.output_count)
    if is_linear:
        return Basis(monomials, center, None)
    input_center = center[: dataset.column_count]
    with np.errstate(all="ignore"):
        radii = np.abs(dataset.sample_rows(SCALE_SAMPLE_ROWS).X.to_dense() - input_center).max(0)
    magnitudes = np.where(radii > 0, radii, np.abs(input_center))
    return Basis(monomials, center, compute_power_of_two_scale(magnitudes))
