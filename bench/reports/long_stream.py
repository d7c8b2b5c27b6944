"""Print the error and the stored size of LinearRegression(half_life=...) along a long stream."""

import argparse
import collections
import pickle

from comparison import harness  # sets environment variables, so it must precede NumPy

# isort: split
import numpy as np

import cgd

# (rows in a chunk, half_life). Small chunks update the factor in place, and large ones merge.
STREAMS = (1_000_000, 100_000), (1000, 20_000), (1000, 50)
ORACLE_HALF_LIFE_COUNT = 140  # older rows have weights below 1e-42


def make_chunk(rng, start, row_count):
    """A timestamp, a column at 1e12 for the first 100 rows, and two with drifting effects."""
    indices = np.arange(start, start + row_count)
    X = np.column_stack([1.7e9 + indices, rng.uniform(-1, 1, (row_count, 3))])
    drifting = np.sin(start / 1e6) * X[:, 2] + np.cos(start / 1e7) * X[:, 3]
    y = 1e-3 * indices + X[:, 1] + drifting + rng.uniform(-1, 1, row_count)
    X[indices < 100, 1] += 1e12
    return X, y


def solve_in_extended_precision(chunks, half_life):
    """Return the weighted least-squares coefficients, refined with long double residuals."""
    X, y = (np.concatenate(parts).astype(np.longdouble) for parts in zip(*chunks, strict=True))
    weights = 0.5 ** (np.arange(len(y), dtype=np.longdouble)[::-1] / half_life)
    X, y = X - np.average(X, 0, weights), y - np.average(y, 0, weights)
    gram, products = X.T * weights @ X, (y * weights) @ X
    coef = np.zeros(X.shape[1], np.longdouble)
    for _ in range(3):
        coef += np.linalg.solve(gram.astype(float), (products - gram @ coef).astype(float))
    return coef


def iterate_rows(row_count, chunk_row_count, half_life):
    """Yield a row of the table at each power of 10 from 1e7 rows."""
    rng, model = np.random.default_rng(0), cgd.LinearRegression(half_life=half_life)
    recent = collections.deque(maxlen=1 + ORACLE_HALF_LIFE_COUNT * half_life // chunk_row_count)
    checkpoint = 10**7
    for stop in range(chunk_row_count, row_count + 1, chunk_row_count):
        recent.append(make_chunk(rng, stop - chunk_row_count, chunk_row_count))
        model.partial_fit(*recent[-1])
        if stop == checkpoint:
            expected = solve_in_extended_precision(recent, half_life)
            deviations = recent[-1][0][-half_life:].std(axis=0)
            error = np.max(np.abs(model.coef_ - expected) * deviations)
            sizes = (f"{n:,}" for n in (chunk_row_count, half_life, stop, len(pickle.dumps(model))))
            yield *sizes, f"{error:.0e}"
            checkpoint *= 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row-count", type=int, default=10**9)
    row_count = parser.parse_args().row_count
    harness.print_table(
        ["Chunk", "`half_life`", "Rows", "Pickled bytes", "Error"],
        (row for stream in STREAMS for row in iterate_rows(row_count, *stream)),
    )


if __name__ == "__main__":
    main()
