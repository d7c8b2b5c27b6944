"""Text columns that are probably not categories: numbers, dates, identifiers and misspellings."""

import itertools
import re
from collections.abc import Hashable, Iterable

import numpy as np

from cgd._types import Array

ADVICE = "or list it in categorical_features to fit its levels."
SAMPLE_SIZE = 200
MAX_SEARCHED_LABELS = 200_000
MIN_IDENTIFIER_ROWS = 100
MAX_UNIQUE_FRACTION = 0.9
# With any decimal and group separator, sign, currency symbol or percent sign.
NUMBER = re.compile(r"[(+\-−$€£¥\s]*[.,]?\d[\d.,'’_\s]*(e[+-]?\d+)?[)%$€£¥\-\s]*", re.IGNORECASE)
# A decimal fraction with a unit or a currency code. A few such labels may well be categories.
QUANTITY = re.compile(r"\s*[^\d\s]{0,3}\s*-?[\d.,' ]*\d[.,]\d+\s*[^\d\s]{0,5}\s*")
MIN_QUANTITY_LABELS = 20
PLACEHOLDER = re.compile(r"\W*(n/?a|nan|null|none|missing|unknown)?\W*", re.IGNORECASE)
MONTH = r"(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
DATE = re.compile(
    rf"\s*([a-z]+,?\s+)?(\d{{1,4}}[-/.年]\s?\d{{1,2}}[-/.月]\s?\d{{1,4}}日?"
    rf"|\d{{1,2}}\w*[-/.\s]*{MONTH}[-/,\s]*\d{{2,4}}"
    rf"|{MONTH}[-/\s]+\d{{1,2}}\w*[-/,\s]+\d{{2,4}})([t,\s].*)?",
    re.IGNORECASE,
)


def _sample_labels(labels: list[Hashable], counts: Array) -> dict[str, int]:
    """Return the labels of evenly spread rows, with their counts."""
    cumulative = np.cumsum(counts)
    size = min(SAMPLE_SIZE, int(cumulative[-1]))
    positions = (np.arange(size) + 0.5) * cumulative[-1] / size
    indices, repeats = np.unique(cumulative.searchsorted(positions, "right"), return_counts=True)
    return {str(labels[i]): n for i, n in zip(indices.tolist(), repeats.tolist(), strict=True)}


def check_text_column(name: str, labels: list[Hashable], counts: Array, has_all_rows: bool) -> None:
    """`counts` has each label's rows. Unless `has_all_rows`, they are a stream's first rows."""
    row_count = int(counts.sum())
    if labels[-1:] == [None]:
        labels, counts = labels[:-1], counts[:-1]
    if not labels:
        if has_all_rows:
            raise create_empty_column_error(name)
        return
    sample = _sample_labels(labels, counts)
    sample = {label: n for label, n in sample.items() if not PLACEHOLDER.fullmatch(label)}
    patterns = [(DATE, "dates", "to_datetime"), (NUMBER, "numbers", "to_numeric")]
    patterns += [(QUANTITY, "numbers", "to_numeric")] * (len(labels) >= MIN_QUANTITY_LABELS)
    for pattern, kind, function in patterns:
        matches = [label for label in sample if pattern.fullmatch(label)]
        if 2 * sum(map(sample.__getitem__, matches)) > sum(sample.values()):
            others = (a for a in labels[:MAX_SEARCHED_LABELS] if not pattern.fullmatch(str(a)))
            exception = "".join(f", besides {a!r}" for a in itertools.islice(others, 1))
            raise ValueError(
                f"{name} holds {kind} as text, such as {matches[0]!r}{exception}. Convert it "
                f"(pandas.{function}, or the options of read_csv), {ADVICE}"
            )
    unique_count = np.count_nonzero(counts == 1)
    is_identifier = unique_count >= MAX_UNIQUE_FRACTION * row_count
    if has_all_rows and row_count >= MIN_IDENTIFIER_ROWS and is_identifier:
        raise ValueError(
            f"{name} looks like an identifier: {unique_count:,} of its {row_count:,} values occur "
            f"once. Drop it, {ADVICE}"
        )
    check_spellings(name, labels)


def create_empty_column_error(name: str) -> ValueError:
    return ValueError(f"{name} has only missing values (NaN or null). Drop it.")


def check_spellings(
    name: str, labels: list[Hashable], previous_labels: Iterable[Hashable] = ()
) -> None:
    """The case of a single letter may be meaningful, and so may that of `previous_labels`."""
    spellings: dict[str, Hashable] = {}
    previous_labels = set(previous_labels)
    for label in labels:
        if isinstance(label, str):
            key = label.strip()
            other = spellings.setdefault(key.casefold() if len(key) > 1 else key, label)
            if other is not label and not previous_labels.issuperset([other, label]):
                raise ValueError(
                    f"{name} has the labels {other!r} and {label!r}, which differ only in spaces "
                    f"or letter case. Give them one spelling (str.strip, str.lower), {ADVICE}"
                )
