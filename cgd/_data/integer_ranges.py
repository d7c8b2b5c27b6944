"""The ranges of integer columns whose values float64 must round."""

MAX_RELATIVE_ERROR = 1e-3  # of the range of a column

type ExactValue = tuple[float, float]  # the nearest float64, and the remainder
type IntegerRanges = dict[str, tuple[ExactValue, ExactValue, float]]
"""The minimum, maximum and largest rounding error of each column of large integers, by name."""


def merge_integer_ranges(a: IntegerRanges, b: IntegerRanges) -> IntegerRanges:
    merged = a | b
    for name in a.keys() & b.keys():
        (minimum, maximum, error), (other_minimum, other_maximum, other_error) = a[name], b[name]
        merged[name] = (
            min(minimum, other_minimum),
            max(maximum, other_maximum),
            max(error, other_error),
        )
    return merged


def check_integer_ranges(ranges: IntegerRanges) -> None:
    """Raise if conversion to float64 loses more than MAX_RELATIVE_ERROR of a column's range."""
    for name, (minimum, maximum, error) in ranges.items():
        extent = (maximum[0] - minimum[0]) + (maximum[1] - minimum[1])
        if 0 < MAX_RELATIVE_ERROR * extent < error:
            raise ValueError(
                f"{name} holds integers that float64 cannot distinguish: their range is "
                f"{extent:g}, and conversion changes them by up to {error:g}. Subtract an integer "
                f"offset such as {int(minimum[0]) + int(minimum[1])} from the column first."
            )
