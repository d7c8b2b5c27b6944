"""Lazy predictions on Dask collections."""

import functools
from collections.abc import Callable

import dask.array
import numpy as np

from cgd._data.reading import is_scalar
from cgd._reductions.dask.pairing import (
    align_columns,
    create_empty,
    get_columns,
    get_partitions,
    get_row_counts,
    normalize_input,
    pair_partitions,
)
from cgd._reductions.dask.tasks import delay_function
from cgd._types import Array, Data


def _predict_partition(
    predict: Callable[..., Array], columns: Data, inputs: tuple[Data, ...]
) -> Array:
    options = {"offset": inputs[1]} if len(inputs) > 1 else {}
    return predict(align_columns(inputs[0], columns), **options)


def predict_lazily(name: str, predict: Callable[..., Array], X: Data, offset: Data = None) -> Data:
    """Return the result of `predict` for each partition, as one Dask array."""
    X = normalize_input(X)
    if offset is not None and is_scalar(offset):
        predict, offset = functools.partial(predict, offset=offset), None
    meta = predict(create_empty(X))
    task = delay_function(name, _predict_partition, predict, get_columns(X))
    if offset is None:
        partitions = [(partition,) for partition in get_partitions(X)]
    else:
        partitions = pair_partitions(X, {"offset": normalize_input(offset)})
    row_counts = get_row_counts(X) or [np.nan] * len(partitions)
    blocks = [
        dask.array.from_delayed(task(partition), (row_count, *meta.shape[1:]), meta=meta)
        for partition, row_count in zip(partitions, row_counts, strict=True)
    ]
    return dask.array.concatenate(blocks, allow_unknown_chunksizes=True)
