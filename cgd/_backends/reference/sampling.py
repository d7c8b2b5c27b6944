"""The rows of each batch."""

from collections.abc import Iterator

from cgd._random import splitmix
from cgd._types import Sampling


def sample_batches(row_count: int, size: int, sampling: Sampling, key: int) -> Iterator[list[int]]:
    """Yield one epoch. A shuffle is Fisher-Yates; a draw is the first `size` swaps of a new one."""
    order, size = list(range(row_count)), min(size, row_count)
    for offset in range(0, row_count, size):
        start = 0 if sampling == "draw" else offset
        stop = min(start + size, row_count)
        for i in range(start, stop if sampling != "in_order" else start):
            j = i + (splitmix(key, offset + i - start) * (row_count - i) >> 64)
            order[i], order[j] = order[j], order[i]
        yield order[start:stop]
