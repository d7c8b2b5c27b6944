"""Tasks on the paired partitions of Dask inputs, and the tree that merges their results."""

import functools
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import dask

from cgd._data.reading import check_targets_present, is_scalar
from cgd._reductions.dask.pairing import (
    align_columns,
    create_empty,
    get_columns,
    get_row_counts,
    normalize_input,
    pair_partitions,
)
from cgd._types import Data

MERGE_FAN_IN = 8

type Stage = Callable[[Any], Any]


def delay_function(
    name: str, function: Callable[..., object], *fixed: object
) -> Callable[..., Any]:
    """Return a delayed function whose tasks have this name in Dask's dashboard."""
    # `fixed` is embedded in each task. As a dependency it would draw rows to its worker.
    delayed = dask.delayed(functools.partial(function, *fixed))
    return lambda *arguments: delayed(*arguments, dask_key_name=f"cgd-{name}-{uuid.uuid4().hex}")


def merge_results[T](merge: Callable[[T, T], T], *results: T | None) -> T | None:
    present = [result for result in results if result is not None]
    return functools.reduce(merge, present) if present else None


def merge_in_tree[T](level: list[Any], merge: Callable[[T, T], T]) -> Any:
    """Return the delayed merge of the delayed values that are not None."""
    merge_group = delay_function("merge", merge_results, merge)
    while len(level) > 1:
        starts = range(0, len(level), MERGE_FAN_IN)
        level = [merge_group(*level[i : i + MERGE_FAN_IN]) for i in starts]
    return level[0]


def _run_stages(stages: tuple[Stage, ...], index: int, value: object) -> object:
    try:
        for stage in stages:
            value = stage(value)
    except ValueError as error:
        raise ValueError(f"In partition {index}: {error}") from None
    return value


class Partition(NamedTuple):
    """A delayed `source`, and the functions that one task applies to it in order."""

    partition_index: int
    source: Any
    stages: tuple[Stage, ...] = ()

    def add_stage(self, stage: Stage) -> Partition:
        return self._replace(stages=(*self.stages, stage))

    def create_task(self, name: str) -> Any:
        return delay_function(name, _run_stages, self.stages, self.partition_index)(self.source)


def _call_with_inputs[T](
    function: Callable[..., T],
    labels: list[Data],
    constants: dict[str, Data],
    names: list[str],
    inputs: tuple[Data, ...],
) -> T:
    columns = constants | dict(zip(names, inputs[2:], strict=True))
    X, y = map(align_columns, inputs[:2], labels, strict=True)
    return function(X, y, columns.pop("sample_weight"), **columns)


class PairedPartitions:
    """The partitions of X, each with its rows of y, of sample_weight and of further `columns`."""

    def __init__(self, X: Data, y: Data, sample_weight: Data, **columns: Data) -> None:
        check_targets_present(y)
        if is_scalar(y):
            raise ValueError("y must have shape (n,) or (n, outputs), but has shape ().")
        X, y = normalize_input(X), normalize_input(y)
        self.row_counts = get_row_counts(X)  # None if they are unknown
        self.empty_inputs = create_empty(X), create_empty(y)
        self.labels, self.constants, others = [get_columns(X), get_columns(y)], {}, {"y": y}
        for name, data in ({"sample_weight": sample_weight} | columns).items():
            if data is None or is_scalar(data):
                self.constants[name] = dask.compute(data)[0]
            else:
                others[name] = normalize_input(data)
        self.names, self.partitions = list(others)[1:], pair_partitions(X, others)

    def apply(self, function: Callable[..., object]) -> list[Partition]:
        """Return function(X, y, sample_weight, **columns) of each partition, not yet computed."""
        call = functools.partial(
            _call_with_inputs, function, self.labels, self.constants, self.names
        )
        return [Partition(i, inputs, (call,)) for i, inputs in enumerate(self.partitions)]

    def reduce[T](self, function: Callable[..., T | None], merge: Callable[[T, T], T]) -> T | None:
        return merge_in_tree([p.create_task("rows") for p in self.apply(function)], merge).compute()
