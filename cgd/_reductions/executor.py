"""Solvers that make full passes see their data only through reductions over its partitions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._types import Data

type Encode = Callable[[Data, Data], tuple[Data, Data]]  # converts y and sample_weight
type PartitionFunction = Callable[[Dataset], Dataset]
type Transform = Callable[[Backend, Dataset], Dataset]


class Reduction[T](Protocol):
    """Frozen and picklable. The size of T never grows with the row count."""

    def compute_partial(self, backend: Backend, dataset: Dataset, /) -> T: ...
    def merge_partials(self, backend: Backend, left: T, right: T, /) -> T: ...


@dataclass(frozen=True)
class FunctionReduction[T]:
    compute: Callable[[Backend, Dataset], T]
    merge: Callable[[T, T], T]

    def compute_partial(self, backend: Backend, dataset: Dataset) -> T:
        return self.compute(backend, dataset)

    def merge_partials(self, backend: Backend, left: T, right: T) -> T:
        return self.merge(left, right)


@dataclass(frozen=True)
class CombinedReduction:
    """Several reductions in one pass. None gives None."""

    reductions: tuple[Reduction[Any] | None, ...]

    def compute_partial(self, backend: Backend, dataset: Dataset) -> list[Any]:
        return [r if r is None else r.compute_partial(backend, dataset) for r in self.reductions]

    def merge_partials(self, backend: Backend, left: list[Any], right: list[Any]) -> list[Any]:
        parts = zip(self.reductions, left, right, strict=True)
        return [r if r is None else r.merge_partials(backend, a, b) for r, a, b in parts]


@dataclass(frozen=True)
class MappedReduction[T]:
    transform: Transform
    reduction: Reduction[T]

    def compute_partial(self, backend: Backend, dataset: Dataset) -> T:
        return self.reduction.compute_partial(backend, self.transform(backend, dataset))

    def merge_partials(self, backend: Backend, left: T, right: T) -> T:
        return self.reduction.merge_partials(backend, left, right)


class Executor(Protocol):
    backend: Backend
    dataset: Dataset  # has the schema, but may have no rows
    partition_count: int
    is_local: bool  # `dataset` has all the rows

    @property
    def rereads_source(self) -> bool:
        """Whether each pass reads and validates the partitions again."""

    def reduce[T](self, reduction: Reduction[T]) -> T:
        """Merge the partial results of the partitions that have weight."""

    def map(self, function: Transform) -> Executor:
        """Return an executor of the transformed partitions, which may be computed in each pass."""

    def get_row_ranges(self) -> list[range]:
        """Return each partition's positions among all rows. Counting them may take a pass."""

    def map_partitions(self, functions: list[PartitionFunction]) -> Executor:
        """Apply one function to each partition, before any transform of `map`."""


class LocalExecutor:
    partition_count, is_local, rereads_source = 1, True, False

    def __init__(self, backend: Backend, dataset: Dataset) -> None:
        self.backend, self.dataset = backend, dataset

    def reduce[T](self, reduction: Reduction[T]) -> T:
        return reduction.compute_partial(self.backend, self.dataset)

    def map(self, function: Transform) -> Executor:
        return LocalExecutor(self.backend, function(self.backend, self.dataset))

    def get_row_ranges(self) -> list[range]:
        return [range(self.dataset.row_count)]

    def map_partitions(self, functions: list[PartitionFunction]) -> Executor:
        return LocalExecutor(self.backend, functions[0](self.dataset))
