"""Time cgd, its baselines and the machine's limits. Import this module before NumPy."""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

# These variables select an older OpenBLAS kernel, which would slow down the baselines.
for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(name, None)

import numpy as np  # noqa: E402

import cgd  # noqa: E402

PAUSE_SECONDS = 0.15  # time for idle thread pools to stop spinning
MIN_SAMPLE_SECONDS = 0.03  # a shorter call is repeated for this long
SLOW_BASELINE_RATIO = 1.5  # a baseline this much slower than the fastest gets two rounds
SLOW_BASELINE_SECONDS = 10  # a baseline slower than this gets one round
THREAD_VARIABLES = "OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OPENBLAS_NUM_THREADS"
COLUMNS = "Work", "cgd, ms", "Fastest peer, ms", "Ratio", "Target", "Share of limit", "Notes"


class MissingPeerError(Exception):
    """No baseline of a workload is available on this machine."""


@dataclass(kw_only=True)
class Workload:
    """One computation as zero-argument implementations: cgd's `run` and the `baselines`.

    `compute_loss` maps a result to a loss. cgd's loss may exceed `expected_loss` by the fraction
    `loss_tolerance`. If `expected_loss` is None, it is the minimum loss of the baselines.
    """

    run: Callable
    baselines: dict[str, Callable]
    compute_loss: Callable
    expected_loss: float | None = None
    loss_tolerance: float = 1e-6
    iteration_count: int = 1  # epochs or chunks per call; reported times are per iteration
    byte_count: float = 0  # minimum read per iteration
    flop_count: float = 0  # minimum per iteration
    is_float32: bool = False
    references: dict[str, Callable] = field(default_factory=dict)  # timed, but not in the ratio
    create_context: Callable = contextlib.nullcontext  # context manager around the timing


@dataclass(kw_only=True)
class Measurement:
    seconds: float
    baseline_name: str
    baseline_seconds: float
    limit_fraction: float  # minimum possible time on this machine, divided by `seconds`
    is_correct: bool
    notes: list[str]

    @property
    def ratio(self):
        return self.baseline_seconds / self.seconds


def time_call(function, pause_seconds=PAUSE_SECONDS):
    """Call `function` for MIN_SAMPLE_SECONDS. Return the minimum seconds and the last result."""
    time.sleep(pause_seconds)
    min_seconds, deadline = np.inf, time.perf_counter() + MIN_SAMPLE_SECONDS
    while True:
        start = time.perf_counter()
        result = function()
        min_seconds = min(min_seconds, time.perf_counter() - start)
        if time.perf_counter() > deadline:
            return min_seconds, result


@functools.cache
def measure_machine_limits():
    """Return the read bandwidth in bytes/s, and the FLOP/s of float64 and float32 products."""
    A, v = np.ones((50_000, 1000)), np.ones(1000)
    bandwidth = A.nbytes / min(time_call(lambda: A @ v)[0] for _ in range(7))
    matrices = [np.ones((2000, 2000), dtype) for dtype in (np.float64, np.float32)]
    return bandwidth, *(
        2 * 2000**3 / min(time_call(lambda B=B: B @ B)[0] for _ in range(5)) for B in matrices
    )


def check_losses(workload, losses):
    """Return whether `losses["cgd"]` is within tolerance, and notes on the differing losses."""
    actual, expected = losses.pop("cgd"), workload.expected_loss
    if expected is None:
        expected = min(losses.values())
    is_correct = np.isfinite(actual) and actual <= expected * (1 + workload.loss_tolerance)
    notes = [] if is_correct else [f"CHECK FAILED: loss {actual:.6g}, expected {expected:.6g}"]
    return is_correct, notes + [
        f"{name}'s loss is {loss / actual:.3g}× cgd's"
        for name, loss in losses.items()
        if loss > actual * (1.01 + workload.loss_tolerance) > 0
    ]


def time_workload(workload, round_count=5):
    """Alternate the implementations, keep the minimum time of each, and check cgd's result."""
    if not workload.baselines:
        raise MissingPeerError("no baseline is installed")
    bandwidth, *flop_rates = measure_machine_limits()
    implementations = {"cgd": workload.run, **workload.baselines, **workload.references}
    checked_names = {"cgd", *(workload.baselines if workload.expected_loss is None else ())}
    seconds, losses = dict.fromkeys(implementations, np.inf), {}
    with warnings.catch_warnings(action="ignore"), workload.create_context():
        for round_index in range(round_count):
            min_baseline_seconds = min(seconds[name] for name in workload.baselines)
            for name, function in implementations.items():
                if name in workload.baselines and (
                    (round_index > 1 and seconds[name] > SLOW_BASELINE_RATIO * min_baseline_seconds)
                    or (round_index > 0 and seconds[name] > SLOW_BASELINE_SECONDS)
                ):
                    continue
                elapsed, result = time_call(function)
                seconds[name] = min(seconds[name], elapsed)
                if round_index == 0 and name in checked_names:
                    loss = float(workload.compute_loss(result))
                    losses[name] = np.inf if np.isnan(loss) else loss
    seconds = {name: value / workload.iteration_count for name, value in seconds.items()}
    is_correct, notes = check_losses(workload, losses)
    baseline_name = min(workload.baselines, key=seconds.get)
    limit_seconds = max(
        workload.byte_count / bandwidth, workload.flop_count / flop_rates[workload.is_float32]
    )
    return Measurement(
        seconds=seconds["cgd"],
        baseline_name=baseline_name,
        baseline_seconds=seconds[baseline_name],
        limit_fraction=limit_seconds / seconds["cgd"],
        is_correct=is_correct,
        notes=[f"{name} {format_milliseconds(seconds[name])} ms" for name in workload.references]
        + notes,
    )


def format_milliseconds(seconds):
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def format_row(cells):
    return "| " + " | ".join(cells) + " |"


def format_header(headings=COLUMNS):
    return format_row(headings) + "\n" + format_row(["---"] * len(headings))


def format_measurement(name, measurement, target_ratio):
    """Return a Markdown row under COLUMNS. `target_ratio` is None if there is no target."""
    ratio = measurement.ratio
    return format_row(
        [
            name,
            format_milliseconds(measurement.seconds),
            f"{measurement.baseline_name} {format_milliseconds(measurement.baseline_seconds)}",
            f"{ratio:.{1 if ratio >= 2 else 2}f}×",
            f"{target_ratio:.2g}×{' missed' * (ratio < target_ratio)}" if target_ratio else "",
            f"{measurement.limit_fraction:.0%}" if measurement.limit_fraction else "",
            "; ".join(measurement.notes),
        ]
    )


def format_unmeasured(name, reason):
    return format_row([name, *[""] * (len(COLUMNS) - 2), reason])


def print_table(headings, rows):
    print(format_header(headings))
    for cells in rows:
        print(format_row(cells), flush=True)


def print_machine_description():
    cgd.show_config()
    for name in THREAD_VARIABLES:
        if name in os.environ:
            print(f"{name}={os.environ[name]} is set, which changes the timings")
    bandwidth, float64_rate, float32_rate = measure_machine_limits()
    print(
        f"reads {bandwidth / 1e9:.1f} GB/s; "
        f"{float64_rate / 1e9:.0f} GFLOP/s in float64, {float32_rate / 1e9:.0f} in float32\n"
    )
