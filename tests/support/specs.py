"""Seeded datasets over shapes, dtypes, memory layouts and sample weights."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse


def to_csr_with_int64_indices(X):
    matrix = sparse.csr_array(X)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "C-slice": lambda X: np.hstack([X, X + np.nan])[:, : X.shape[1]],
    "F-slice": lambda X: np.asfortranarray(np.vstack([X, X + np.nan]))[: len(X)],
    "csr": sparse.csr_matrix,
    "csr64": to_csr_with_int64_indices,
}


@dataclass(frozen=True)
class DatasetSpec:
    row_count: int
    column_count: int
    dtype: str = "float64"
    layout: str = "C"
    is_weighted: bool = False
    output_count: int = 0

    def __str__(self):
        return "-".join(map(str, vars(self).values()))

    @property
    def tolerance(self):
        return 2e-4 if self.dtype == "float32" else 1e-10

    def create_arrays(self):
        rng = np.random.default_rng([self.row_count, self.column_count])
        X = rng.standard_normal((self.row_count, self.column_count)) + 0.3
        if "csr" in self.layout:
            X *= rng.random(X.shape) < np.append(0.9, np.full(self.column_count - 1, 0.1))
        output_shape = (self.output_count,) * bool(self.output_count)
        y = X @ rng.standard_normal((self.column_count, *output_shape)) / self.column_count**0.5
        y += 2 + 0.3 * rng.standard_normal(y.shape)
        sample_weight = rng.uniform(0.5, 3, self.row_count) * (np.arange(self.row_count) % 7 != 3)
        X = LAYOUTS[self.layout](X.astype(self.dtype))
        return X, y.astype(self.dtype), sample_weight if self.is_weighted else None


def create_random_spec(seed, max_row_count=300, max_column_count=140):
    rng = np.random.default_rng(seed)
    return DatasetSpec(
        int(max_row_count ** rng.random() + 0.5),
        int(max_column_count ** rng.random() + 0.5),
        str(rng.choice(["float32", "float64"])),
        str(rng.choice(list(LAYOUTS))),
        bool(rng.integers(2)),
        int(rng.choice([0, 0, 1, 3])),
    )


DATASET_SPECS = [
    DatasetSpec(1, 1),
    DatasetSpec(1, 9, layout="F"),
    DatasetSpec(67, 1, "float32", is_weighted=True),
    DatasetSpec(131, 7, output_count=2),
    DatasetSpec(131, 8, is_weighted=True),
    DatasetSpec(259, 15, "float32"),
    DatasetSpec(259, 16, "float32", "F", True, 3),
    DatasetSpec(1031, 17, layout="F"),
    DatasetSpec(203, 33, layout="C-slice", is_weighted=True, output_count=1),
    DatasetSpec(203, 31, "float32", "F-slice"),
    DatasetSpec(97, 131, output_count=9),
    DatasetSpec(611, 350, "float32", is_weighted=True),
    DatasetSpec(701, 227, is_weighted=True, output_count=2),
    DatasetSpec(701, 451, "float32", "F"),
    DatasetSpec(611, 40, layout="csr"),
    DatasetSpec(211, 70, "float32", "csr64", True, 2),
]
# CGD_RANDOM_INPUTS is the number of additional random specs; the sanitizer job raises it.
DATASET_SPECS += [
    create_random_spec(seed) for seed in range(int(os.environ.get("CGD_RANDOM_INPUTS", 4)))
]
parametrize_datasets = pytest.mark.parametrize("spec", DATASET_SPECS, ids=str)

SHORT_FIT_PARAMETERS = {"max_iter": 2, "tol": None, "random_state": 0}
