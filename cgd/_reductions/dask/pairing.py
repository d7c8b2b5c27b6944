"""Splits Dask X, y and sample_weight into partitions whose rows are paired correctly."""

import itertools
import re
import sys
from typing import Any

import dask
import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task
lazy from dask.dataframe.dask_expr._expr import are_co_aligned

from cgd._data.columns import is_instance_of
from cgd._data.frames import convert_xarray, is_dask
from cgd._data.matrix import is_scipy_sparse
from cgd._data.reading import create_row_count_error
from cgd._types import Data

# Tasks whose row order depends on timing, or on the columns that the optimizer selects.
SHUFFLE_TASK_NAME = re.compile("(disk|p2p|task|simple)shuffle|hashjoinp2p|broadcastjoin")


def _is_frame(data: Data) -> bool:
    return is_dask(data) and hasattr(data, "divisions")


def _is_pandas(data: Data) -> bool:
    return is_instance_of(data, "pandas", "DataFrame", "Series")


def normalize_input(data: Data) -> Data:
    """Return a Dask frame, a Dask array with one block per row range, or sliceable local data."""
    if not is_dask(data):
        return data.toarray() if is_scipy_sparse(data) else convert_xarray(data)
    if is_instance_of(data, "xarray", "DataArray", "Variable"):
        data = data.data
    return data if _is_frame(data) or data.ndim < 2 else data.rechunk({1: -1})


def create_empty(data: Data) -> Data:
    """Return local data with no rows, and with the columns of `data`."""
    if _is_frame(data):
        return data._meta
    if not is_dask(data):
        if _is_pandas(data):
            return data.iloc[:0]
        return np.empty((0, *np.shape(_slice_rows(data, 0, min(1, len(data))))[1:]))
    shape = (0, *data.shape[1:])
    if np.isnan(shape).any():
        raise ValueError(
            "The Dask array's number of columns is unknown. Call .compute_chunk_sizes() on it."
        )
    return type(data._meta)(shape) if is_scipy_sparse(data._meta) else np.empty(shape, data.dtype)


def get_row_counts(collection: Data) -> tuple[int, ...] | None:
    """Return the row count of each partition, if known without computing."""
    return None if _is_frame(collection) or np.isnan(collection.shape[0]) else collection.chunks[0]


def get_partitions(collection: Data, optimize_graph: bool = True) -> list[Any]:
    partitions = collection.to_delayed(optimize_graph=optimize_graph)
    return partitions if _is_frame(collection) else list(partitions.ravel())


def get_columns(data: Data) -> Any:
    """Return the column labels that a Dask frame declares, or None for other data."""
    return data.columns if _is_frame(data) and data.ndim == 2 else None


def align_columns(partition: Data, columns: Any) -> Data:
    """Put the columns of a partition in the declared order, which Dask does not enforce."""
    if columns is None or not hasattr(partition, "columns") or partition.columns.equals(columns):
        return partition
    if len(partition.columns) != len(columns) or set(partition.columns) != set(columns):
        raise ValueError(
            f"A partition has the columns {list(partition.columns)}, but its Dask frame declares "
            f"{list(columns)}. Correct the frame's meta, or select the same columns in all "
            "partitions."
        )
    return partition.loc[:, columns]


def _find_shuffles(data: Data, optimize_graph: bool) -> set[str]:
    """Return the labels of the shuffle tasks that run when `data` is computed."""
    if not is_dask(data):
        return set()
    graph = (data.optimize() if optimize_graph and _is_frame(data) else data).__dask_graph__()
    return {
        name
        for key, task in graph.items()
        if SHUFFLE_TASK_NAME.search(name := str(key[0] if isinstance(key, tuple) else key))
        # A persisted partition keeps the name of its task, but is data or an alias.
        and (isinstance(task, Task) or (type(task) is tuple and callable(task[0])))
    }


def _shares_partitions(X: Data, data: Data) -> bool:
    if not (_is_frame(X) and _is_frame(data)):
        return False
    return X.npartitions == data.npartitions and are_co_aligned(X.expr, data.expr)


def _check_same_shuffles(X: Data, inputs: dict[str, Data]) -> None:
    shuffles = _find_shuffles(X, optimize_graph=False)
    for name, data in inputs.items():
        if not _shares_partitions(X, data) and _find_shuffles(data, False) != shuffles:
            raise ValueError(
                f"The rows of X and {name} may be in different orders: they do not come from the "
                "same Dask shuffle (merge, sort_values, set_index, shuffle, groupby or "
                "drop_duplicates), and each execution of a shuffle can order rows differently. "
                f"Select X and {name} as columns of one Dask frame after its last shuffle, without "
                "to_dask_array, or call frame = frame.persist() first and derive both from that."
            )


def _fingerprint_rows(partition: Data) -> tuple[int, int, int]:
    """Return the row count and, for pandas, Σ hash(label) and Σ position * hash(label)."""
    if not _is_pandas(partition):
        return partition.shape[0] if is_scipy_sparse(partition) else len(partition), 0, 0
    hashes = sys.modules["pandas"].util.hash_pandas_object(partition.index).to_numpy()
    return len(hashes), int(hashes.sum()), int(hashes @ np.arange(len(hashes), dtype=np.uint64))


def _fingerprint_partitions(data: Data, partitions: list[Any]) -> list[Any]:
    if not is_dask(data):
        return [_fingerprint_rows(data)]
    if row_counts := get_row_counts(data):
        return [(row_count, 0, 0) for row_count in row_counts]
    return [dask.delayed(_fingerprint_rows)(partition) for partition in partitions]


def _hash_labels(fingerprints: list[tuple[int, int, int]]) -> tuple[int, int]:
    """Return hashes of the labels as a multiset and as a sequence, for any partitioning."""
    start = labels = order = 0
    for row_count, hash_sum, weighted_sum in fingerprints:
        labels, order = labels + hash_sum, order + weighted_sum + start * hash_sum
        start += row_count
    return labels % 2**64, order % 2**64


def _check_fingerprints(expected: list[Any], actual: list[Any], parameter_name: str) -> None:
    expected_count, actual_count = (
        sum(s[0] for s in fingerprints) for fingerprints in (expected, actual)
    )
    if expected_count != actual_count:
        raise create_row_count_error(parameter_name, expected_count, actual_count)
    (labels, order), (other_labels, other_order) = _hash_labels(expected), _hash_labels(actual)
    if labels == other_labels and order != other_order:
        raise ValueError(
            f"X and {parameter_name} have the same index labels in different orders, and rows "
            "pair by position. Take both from one frame."
        )


def _slice_rows(data: Data, start: int, stop: int) -> Data:
    """Slice by position. The type is kept, and with it masks, nulls and exact integers."""
    if _is_pandas(data):
        return data.iloc[start:stop]
    if is_instance_of(data, "pyarrow", "Array", "ChunkedArray", "Table", "RecordBatch"):
        return data.take(np.arange(start, stop))  # a slice would be pickled with all its buffers
    return normalize_input(data)[start:stop]


def _concatenate_rows(*blocks: Data) -> Data:
    if _is_pandas(blocks[0]):
        return sys.modules["pandas"].concat(blocks)
    return np.ma.concatenate(blocks)


def _repartition(
    data: Data, partitions: list[Any], row_counts: list[int], requested_counts: list[int]
) -> list[Any]:
    """Return the rows of `data` as delayed partitions with `requested_counts` rows."""
    bounds = list(itertools.pairwise(itertools.accumulate(requested_counts, initial=0)))
    if not is_dask(data):
        return [
            dask.delayed(_slice_rows(data, a, b) if b > a else create_empty(data), traverse=False)
            for a, b in bounds
        ]
    if row_counts == requested_counts:
        return partitions
    offsets, results = np.cumsum([0, *row_counts]), []
    for start, stop in bounds:
        blocks = [
            dask.delayed(_slice_rows)(partitions[i], max(start - offsets[i], 0), stop - offsets[i])
            for i in range(offsets.searchsorted(start, "right") - 1, offsets.searchsorted(stop))
            if row_counts[i]
        ]
        results.append(dask.delayed(_concatenate_rows)(*blocks) if blocks else create_empty(data))
    return results


def _optimize_arrays(arrays: dict[str, Any]) -> dict[str, Any]:
    """Optimize as one graph. Otherwise each array runs its own copy of their shared tasks."""
    if not arrays:
        return {}
    graph = dask.array.optimize(
        HighLevelGraph.merge(*(array.dask for array in arrays.values())),
        [array.__dask_keys__() for array in arrays.values()],
    )
    return {
        name: dask.array.Array(dict(graph), array.name, array.chunks, meta=array._meta)
        for name, array in arrays.items()
    }


def _pack_inputs(*inputs: Data) -> tuple[Data, ...]:
    return inputs


def pair_partitions(X: Data, others: dict[str, Data]) -> list[Any]:
    """Return a delayed tuple of X and the `others` for each partition of normalized inputs."""
    inputs = {"X": X} | others
    # The optimizer would give each input its own copy of a shuffle, with only its own columns.
    optimize_graph = not any(_find_shuffles(data, True) for data in inputs.values())
    if not optimize_graph:
        _check_same_shuffles(X, others)
    aligned = [name for name, data in others.items() if _shares_partitions(X, data)]
    partitions: dict[str, list[Any]] = {}
    if aligned:
        # One expression, so that Dask partitions and computes their common source once.
        options = {"meta": (None, object), "enforce_metadata": False, "align_dataframes": False}
        frame = X.map_partitions(_pack_inputs, *(inputs[name] for name in aligned), **options)
        packed = get_partitions(frame, optimize_graph)
        if len(aligned) == len(others):
            return packed
        partitions = {name: [p[i] for p in packed] for i, name in enumerate(["X", *aligned])}
    arrays = {name: data for name, data in inputs.items() if is_dask(data) and not _is_frame(data)}
    if optimize_graph:
        inputs |= _optimize_arrays(arrays)
    for name in inputs.keys() - partitions.keys():
        data, optimize = inputs[name], optimize_graph and name not in arrays
        partitions[name] = get_partitions(data, optimize) if is_dask(data) else []
    unaligned = [name for name in others if name not in aligned]
    (fingerprints,) = dask.compute(
        {
            name: _fingerprint_partitions(inputs[name], partitions[name])
            for name in ["X", *unaligned]
        }
    )
    row_counts = {
        name: [fingerprint[0] for fingerprint in fingerprints[name]] for name in fingerprints
    }
    for name in unaligned:
        _check_fingerprints(fingerprints["X"], fingerprints[name], name)
        partitions[name] = _repartition(
            inputs[name], partitions[name], row_counts[name], row_counts["X"]
        )
    return list(zip(*(partitions[name] for name in inputs), strict=True))
