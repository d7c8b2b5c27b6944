"""Compare the speed and the results of two built checkouts of cgd.

Each checkout runs in one persistent subprocess, and the two alternate on every call. The ratio is
the minimum time of `after` over that of `before`, so a ratio above 1 is a slowdown. The exit status
is 1 if a call raises an exception or its results differ.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

BENCH_DIRECTORY = Path(__file__).resolve().parent.parent
MIN_ROUND_COUNT = 2
MAX_EXPECTED_RATIO = 1.05


class Worker:
    """A `checkout_worker` subprocess that imports cgd from `checkout_directory`."""

    def __init__(self, checkout_directory, exit_stack):
        self.directory = checkout_directory.resolve()
        self.process = exit_stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "comparison.checkout_worker"],
                cwd=BENCH_DIRECTORY,
                env=os.environ | {"PYTHONPATH": str(self.directory)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        response = self.read_response()
        if Path(response["path"]).parent.parent != self.directory:
            sys.exit(f"cgd was imported from {response['path']}, not from {self.directory}")
        self.call_names = response["names"]

    def read_response(self):
        if line := self.process.stdout.readline():
            return json.loads(line)
        sys.exit(f"The worker for {self.directory} exited with status {self.process.wait()}")

    def request_sample(self, call_name):
        print(json.dumps(call_name), file=self.process.stdin, flush=True)
        response = self.read_response()
        if "error" in response:
            raise RuntimeError(f"{self.directory}: {response['error']}")
        return response


def compare_call(workers, call_name, deadline):
    """Sample until `deadline`. Return each worker's minimum seconds, and if the digests match."""
    samples, round_index = {worker: [] for worker in workers}, 0
    while round_index < MIN_ROUND_COUNT or time.monotonic() < deadline:
        for worker in reversed(workers) if round_index % 2 else workers:
            samples[worker].append(worker.request_sample(call_name))
        round_index += 1
    seconds = [min(sample["seconds"] for sample in samples[worker]) for worker in workers]
    return *seconds, len({samples[worker][0]["digest"] for worker in workers}) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="root directory of a checkout, built in place")
    parser.add_argument("after", type=Path)
    parser.add_argument("patterns", nargs="*", help="regular expressions for call names")
    parser.add_argument("--seconds", type=float, default=90, help="total duration (default: 90)")
    arguments = parser.parse_args()
    deadline, ratios, failure_count = time.monotonic() + arguments.seconds, [], 0
    directories = arguments.before, arguments.after
    for directory in directories:
        if not any((directory / "cgd").rglob("*.so")):
            parser.error(
                f"{directory / 'cgd'} has no compiled modules; build the checkout in place"
            )
    with contextlib.ExitStack() as exit_stack:
        workers = [Worker(directory, exit_stack) for directory in directories]
        pattern = "|".join(arguments.patterns)
        names = [name for name in workers[0].call_names if re.search(pattern, name)]
        if not names:
            parser.error(f"no call name matches {arguments.patterns}")
        print("| Call | Before, ms | After, ms | After / before | Bit-identical |")
        print("| --- " * 5 + "|")
        for index, name in enumerate(names):
            now = time.monotonic()
            call_deadline = now + (deadline - now) / (len(names) - index)
            try:
                before, after, is_identical = compare_call(workers, name, call_deadline)
            except RuntimeError as error:
                failure_count += 1
                print(f"| {name} | | | | {error} |", flush=True)
                continue
            ratios.append(after / before)
            failure_count += not is_identical
            print(
                f"| {name} | {1e3 * before:.4g} | {1e3 * after:.4g} | "
                f"{ratios[-1]:.3f}{' SLOWER' * (ratios[-1] > MAX_EXPECTED_RATIO)} | "
                f"{'yes' if is_identical else 'NO'} |",
                flush=True,
            )
    print(f"\n{len(names) - failure_count} of {len(names)} results are bit-identical.")
    if ratios:
        print(
            f"Ratio: geometric mean {statistics.geometric_mean(ratios):.3f}, "
            f"maximum {max(ratios):.3f}, "
            f"{sum(ratio > MAX_EXPECTED_RATIO for ratio in ratios)} above {MAX_EXPECTED_RATIO}."
        )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
