"""The executor of a Dask collection."""

import copy
import functools
import itertools
import operator
from typing import NamedTuple

import numpy as np

from cgd._backends import get_backend
from cgd._data.dataset import Dataset
from cgd._data.encoding import Encoding
from cgd._data.groups import attach_columns
from cgd._data.integer_ranges import IntegerRanges, check_integer_ranges, merge_integer_ranges
from cgd._data.schema import FeatureSchema
from cgd._data.table import Table
from cgd._data.table_encoding import encode_table
from cgd._data.table_reader import TableReader, attach_targets
from cgd._data.table_statistics import TableStatistics, measure_table
from cgd._reductions.dask.cache import PartitionCache
from cgd._reductions.dask.tasks import PairedPartitions, Partition
from cgd._reductions.executor import Encode, PartitionFunction, Reduction, Transform
from cgd._types import Data


class PartialResult[T](NamedTuple):
    result: T
    integer_ranges: IntegerRanges


def _compute_partial[T](
    work: tuple[tuple[Transform, ...], Reduction[T]],
    backend_name: str,
    n_jobs: int,
    dataset: Dataset,
) -> PartialResult[T] | None:
    backend = get_backend(backend_name, n_jobs)
    if dataset.total_weight == 0:
        dataset.check_finite()
        return None
    # A copy, because its arrays arrive as views of a message, at any alignment.
    transforms, reduction = copy.deepcopy(work)
    with np.errstate(all="ignore"):  # as on the client, where results are checked
        for transform in transforms:
            if (dataset := transform(backend, dataset)).total_weight == 0:
                return None
        result = reduction.compute_partial(backend, dataset)
    return PartialResult(result, dataset.schema.integer_ranges or {})


def _merge_partials[T](
    reduction: Reduction[T], backend_name: str, left: PartialResult[T], right: PartialResult[T]
) -> PartialResult[T]:
    merged = reduction.merge_partials(get_backend(backend_name, 1), left.result, right.result)
    return PartialResult(merged, merge_integer_ranges(left.integer_ranges, right.integer_ranges))


class UnencodedPartition(NamedTuple):
    """Validated rows that await the levels of all partitions."""

    table: Table
    dataset: Dataset  # without X

    def estimate_byte_count(self) -> int:
        return self.dataset.estimate_byte_count() + 8 * self.table.row_count * len(
            self.table.columns
        )


class PartitionReader(NamedTuple):
    reader: TableReader
    encode_targets: Encode
    schema: FeatureSchema | None

    def read_dataset(self, X: Data, y: Data, weights: Data, **columns: Data) -> Dataset:
        dataset = self.reader.read_partition(X, *self.encode_targets(y, weights), self.schema)
        return attach_columns(dataset, X, columns)

    def read_table(self, X: Data, y: Data, weights: Data, **columns: Data) -> UnencodedPartition:
        table = self.reader.read_table(X, self.schema, is_required=True)
        assert table is not None
        dataset = attach_targets(table, X, *self.encode_targets(y, weights), True)
        return UnencodedPartition(table, attach_columns(dataset, X, columns))

    def measure_table(self, partition: UnencodedPartition) -> TableStatistics:
        return measure_table(partition.table, partition.dataset.sample_weight, self.reader.imputes)


def _encode_partition(encoding: Encoding, partition: UnencodedPartition) -> Dataset:
    return encode_table(partition.table, partition.dataset, encoding)


def _encode_partitions(
    inputs: PairedPartitions, reader: PartitionReader
) -> tuple[Encoding, list[Partition]]:
    """Make the pass that lists the levels, and return the partitions under their encoding."""
    tables = PartitionCache(inputs.apply(reader.read_table))
    statistics = tables.reduce("levels", reader.measure_table, TableStatistics.merge)
    assert statistics is not None
    encoding = statistics.resolve_encoding(reader.schema, has_all_rows=True)
    encode = functools.partial(_encode_partition, encoding)
    return encoding, [partition.add_stage(encode) for partition in tables.partitions]


def _count_rows(dataset: Dataset) -> tuple[int, ...]:
    return (dataset.row_count,)


def _keep_targets(y: Data, sample_weight: Data) -> tuple[Data, Data]:
    return y, sample_weight


class DaskExecutor:
    is_local = False
    transforms: tuple[Transform, ...] = ()

    def __init__(
        self,
        inputs: PairedPartitions,
        reader: TableReader,
        encode: Encode | None,
        previous: FeatureSchema | None,
        backend_name: str,
        n_jobs: int | None,
    ) -> None:
        """`encode` converts a partition's y and sample_weight."""
        self.backend, self.backend_name = get_backend(backend_name, 1), backend_name
        self.n_jobs = n_jobs or 1  # Dask already runs a task on each core
        self.partition_count, (X, y) = len(inputs.partitions), inputs.empty_inputs
        self.row_counts, encode = inputs.row_counts, encode or _keep_targets
        schema = reader.read_training_data(X, *encode(y, None), None, is_partial=True).schema
        table = reader.read_table(X, previous)
        # An empty column of objects may stand for text.
        if table and (schema.encoding or any(column.kind != "number" for column in table.columns)):
            encoding, partitions = _encode_partitions(
                inputs, PartitionReader(reader, encode, previous)
            )
            schema = schema._replace(encoding=encoding)
        else:
            partitions = inputs.apply(PartitionReader(reader, encode, schema).read_dataset)
        self.cache = PartitionCache(partitions)  # shared by the executors that `map` returns
        names = [*inputs.names, *inputs.constants]
        columns = {name: np.zeros(0) for name in names if name.startswith(("groups", "offset"))}
        self.dataset = PartitionReader(reader, encode, schema).read_dataset(X, y, None, **columns)

    @property
    def rereads_source(self) -> bool:
        return bool(self.cache.uncached_indices)

    def map(self, function: Transform) -> DaskExecutor:
        executor = copy.copy(self)
        executor.transforms = *self.transforms, function
        executor.dataset = function(self.backend, self.dataset)
        return executor

    def get_row_ranges(self) -> list[range]:
        self.row_counts = self.row_counts or self.cache.reduce("count", _count_rows, operator.add)
        bounds = itertools.accumulate(self.row_counts or (), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    def map_partitions(self, functions: list[PartitionFunction]) -> DaskExecutor:
        executor, pairs = copy.copy(self), zip(self.cache.partitions, functions, strict=True)
        executor.cache = PartitionCache([partition.add_stage(f) for partition, f in pairs])
        return executor

    def reduce[T](self, reduction: Reduction[T]) -> T:
        work = self.transforms, reduction
        compute = functools.partial(_compute_partial, work, self.backend_name, self.n_jobs)
        merge = functools.partial(_merge_partials, reduction, self.backend_name)
        merged: PartialResult[T] | None = self.cache.reduce(
            type(reduction).__name__, compute, merge
        )
        if merged is None:
            raise ValueError(
                "X has no rows, or every sample_weight is zero, so there is nothing to fit."
            )
        check_integer_ranges(merged.integer_ranges)
        schema = self.dataset.schema._replace(integer_ranges=merged.integer_ranges)
        self.dataset = self.dataset._replace(schema=schema)
        return merged.result
