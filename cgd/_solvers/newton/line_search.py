"""A line search on the slope, which stays accurate where differences of values do not."""

import math
from collections.abc import Callable

from cgd._solvers.newton.matrix_free import compute_dot
from cgd._solvers.newton.objective import Point
from cgd._types import Array

MAX_TRIALS = 80
MAX_REMAINING_SLOPE, MAX_REVERSED_SLOPE = 0.34, 0.6  # as fractions of the initial slope
EXPANSION = 2.5
MAX_ROUNDING_ERROR_RATIO = 1e4  # of a value's true rounding error over its estimate


def search_line(
    evaluate: Callable[[Array], Point],
    start: Point,
    step: Array,
    rounding_error: float,
    is_convex: bool,
    l1_change: float | None,
) -> tuple[Point, float]:
    """Return a point that is no worse than `start`, and its multiple of `step`.

    A proximal step is never extended. Its `l1_change` bounds the penalty's slope along it.
    """
    initial_slope = compute_dot(start.negative_gradient, step) - (l1_change or 0)
    if not initial_slope > 0:
        return start, 0.0
    best, length = start, 1.0
    lower, lower_slope = 0.0, initial_slope
    upper, upper_slope = math.inf, 0.0
    for _ in range(MAX_TRIALS):
        point = evaluate(start.coefficients + length * step)
        slope = (
            compute_dot(point.negative_gradient, step) if math.isfinite(point.value) else -math.inf
        )
        slope -= l1_change or 0
        # Convexity implies a decrease, unless the slope is itself only rounding error.
        max_increase = rounding_error * (
            MAX_ROUNDING_ERROR_RATIO if is_convex and slope >= 0 else 1
        )
        is_lower = point.value <= best.value + max_increase
        max_slope = MAX_REMAINING_SLOPE if upper == math.inf else MAX_REVERSED_SLOPE
        if is_lower and -MAX_REVERSED_SLOPE * initial_slope <= slope <= max_slope * initial_slope:
            return point, length
        if is_lower and slope > 0:
            best, lower, lower_slope = point, length, slope
            if l1_change is not None and length == 1:
                break
        elif lower >= 1:  # an expansion has failed
            break
        else:
            upper, upper_slope = length, slope if slope < 0 else -lower_slope
        if upper == math.inf:
            length *= EXPANSION
            continue
        fraction = lower_slope / (lower_slope - upper_slope)
        if not lower and math.isfinite(point.value):  # the minimum of a parabola through the values
            linear_decrease = length * initial_slope
            fraction = min(
                fraction,
                linear_decrease
                / max(2 * (linear_decrease + point.value - start.value), linear_decrease),
            )
        length = lower + (upper - lower) * min(0.9, max(0.1, fraction))
        if upper - lower < 1e-3 * lower:
            break
    return best, lower
