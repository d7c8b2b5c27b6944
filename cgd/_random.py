"""Counter-based random numbers, so that a run's random state is only a seed and an epoch count."""

UINT64_MASK = 2**64 - 1


def splitmix(key: int, index: int) -> int:
    """Return output `index` of SplitMix64 seeded with `key`."""
    z = (key + (index + 1) * 0x9E3779B97F4A7C15) & UINT64_MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & UINT64_MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & UINT64_MASK
    return z ^ z >> 31
