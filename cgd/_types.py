"""Type aliases and constants that the whole package shares."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Data = Any
"""Unvalidated input: an array, a list, a sparse matrix, a data frame or a Dask collection."""

type Labels = Sequence[Hashable] | None
type BackendName = Literal["auto", "cython", "numpy"]
type Sampling = Literal["shuffle", "draw", "in_order"]
type Seed = int | np.random.Generator | np.random.RandomState | None

FLOAT_DTYPES = np.dtype(np.float64), np.dtype(np.float32)  # that the kernels compute in
EPS = float(np.finfo(np.float64).eps)
GOLDEN_RATIO = 0.6180339887498949  # its multiples modulo 1 spread evenly, and have no period
