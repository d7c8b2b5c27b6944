"""Keeps validated partitions on their workers from the first pass on, as far as they fit."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import dask
lazy import distributed

from cgd._reductions.dask.tasks import (
    Partition,
    Stage,
    delay_function,
    merge_in_tree,
    merge_results,
)

MAX_CACHED_FRACTION = 0.25  # of the memory limit


class CacheEntry:
    """Dask neither traverses this class nor underestimates its size."""

    def __init__(self, value: Any) -> None:
        self.value, self.byte_count = value, value.estimate_byte_count()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """On another worker, the arrays arrive as views of a message, at any alignment."""
        vars(self).update(copy.deepcopy(state))

    def __sizeof__(self) -> int:
        return self.byte_count


class MeasuredResult[T](NamedTuple):
    result: T | None
    byte_counts: dict[int, int]  # by partition index


def _get_memory_limit() -> float:
    """Return the bytes that the workers, or without a cluster this machine, can hold."""
    try:
        workers = distributed.get_client().scheduler_info(n_workers=-1)["workers"].values()
    except ValueError:
        return distributed.system.MEMORY_LIMIT
    return sum(worker["memory_limit"] or 0 for worker in workers)


def _keep_entry(max_byte_count: float, entry: CacheEntry) -> CacheEntry | None:
    return entry if entry.byte_count <= max_byte_count else None


def _compute_and_measure(compute: Stage, index: int, entry: CacheEntry) -> MeasuredResult[Any]:
    return MeasuredResult(compute(entry.value), {index: entry.byte_count})


def _merge_measured[T](
    merge: Callable[[T, T], T], left: MeasuredResult[T], right: MeasuredResult[T]
) -> MeasuredResult[T]:
    result = merge_results(merge, left.result, right.result)
    return MeasuredResult(result, left.byte_counts | right.byte_counts)


class PartitionCache:
    """The first pass keeps each partition that is within an equal share of the memory budget.

    If some are larger but all fit together, the second pass keeps those too.
    """

    def __init__(self, partitions: list[Partition]) -> None:
        self.partitions, self.uncached_indices = partitions, set(range(len(partitions)))
        self.total_byte_count = self.pass_count = 0

    def reduce[T](
        self, name: str, compute: Callable[[Any], T | None], merge: Callable[[T, T], T]
    ) -> T | None:
        """Merge the results of `compute` on the partitions that are not None."""
        if max_byte_count := self._choose_max_byte_count():
            return self._reduce_and_keep(name, compute, merge, max_byte_count)
        tasks = [partition.add_stage(compute).create_task(name) for partition in self.partitions]
        return merge_in_tree(tasks, merge).compute()

    def _choose_max_byte_count(self) -> float:
        """Return the size up to which this pass keeps a partition, or 0 to keep no more."""
        self.pass_count += 1
        if self.pass_count > 2 or not self.uncached_indices:
            return 0
        budget = MAX_CACHED_FRACTION * _get_memory_limit()
        if self.pass_count == 1:
            return max(1, budget / len(self.partitions))
        return math.inf if self.total_byte_count <= budget else 0

    def _reduce_and_keep[T](
        self,
        name: str,
        compute: Callable[[Any], T | None],
        merge: Callable[[T, T], T],
        max_byte_count: float,
    ) -> T | None:
        keep, tasks, kept = delay_function("cache", _keep_entry, max_byte_count), [], []
        for i, partition in enumerate(self.partitions):
            entry = partition.add_stage(CacheEntry).create_task("read")
            measure = functools.partial(_compute_and_measure, compute, i)
            tasks.append(Partition(i, entry, (measure,)).create_task(name))
            kept.append(keep(entry))
        root, *kept = dask.persist(
            merge_in_tree(tasks, functools.partial(_merge_measured, merge)), *kept
        )
        try:
            result, byte_counts = root.compute()
        except BaseException:
            # The client holds a failed future's exception, and with its traceback, all of these.
            for future in distributed.futures_of([root, *kept]):
                future.release()
            raise
        self.total_byte_count = sum(byte_counts.values())
        self.uncached_indices = {i for i, count in byte_counts.items() if count > max_byte_count}
        for i in byte_counts.keys() - self.uncached_indices:
            self.partitions[i] = Partition(i, kept[i], (operator.attrgetter("value"),))
        return result
