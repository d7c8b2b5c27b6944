"""The instruction set and the thread count that this process may use."""

import contextlib
import functools
import importlib
import importlib.util
import math
import os
from pathlib import Path
from types import ModuleType

from cgd._validation import validate_choice

INSTRUCTION_SETS = "baseline", "avx2", "avx512"
MAX_THREADS = 256
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
CPU_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]  # cgroup v2, v1
OMP_NUM_THREADS_AT_IMPORT = os.environ.get("OMP_NUM_THREADS")


@functools.cache
def load_runtime() -> ModuleType:
    return importlib.import_module("cgd._kernels.runtime")


# threadpoolctl limits only the libraries that are already loaded, so OpenMP loads with the package.
# The first call reports a failure.
with contextlib.suppress(ImportError):
    load_runtime()


@functools.cache
def load_kernels(name: str, instruction_set: str, item_size: int) -> ModuleType:
    return importlib.import_module(f"cgd._kernels.{name}_{instruction_set}_{8 * item_size}")


def find_built_instruction_sets() -> list[str]:
    return [s for s in INSTRUCTION_SETS if importlib.util.find_spec(f"cgd._kernels.linear_{s}_64")]


@functools.cache
def select_instruction_set() -> str:
    """Return the fastest set that is built, that the processor has, and that CGD_ISA allows."""
    limit = validate_choice("CGD_ISA", os.environ.get("CGD_ISA") or "avx512", INSTRUCTION_SETS)
    allowed = load_runtime().get_instruction_sets()[: INSTRUCTION_SETS.index(limit) + 1]
    usable = [name for name in allowed if name in find_built_instruction_sets()]
    if not usable:
        raise ImportError(f"none is built for {' or '.join(allowed)}")
    load_kernels("linear", usable[-1], 8)
    return usable[-1]


@functools.cache
def _read_cpu_quota() -> int:
    """Return the cgroup's CPU quota in cores, or MAX_THREADS if there is none.

    joblib.cpu_count() includes the calling thread's affinity, which can change later and is a
    single core under OMP_PROC_BIND. OpenMP accounts for affinity on each call.
    """
    for names in CPU_QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # an absent file, or the quota "max"
            text = " ".join((CGROUP_DIRECTORY / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                return math.ceil(quota / period)
    return MAX_THREADS


@functools.cache
def _read_environment_limit() -> int:
    """Return the thread limit from the variables that OpenMP did not read when it was loaded."""
    values = [os.environ.get("LOKY_MAX_CPU_COUNT", "")]
    if (omp_num_threads := os.environ.get("OMP_NUM_THREADS", "")) != OMP_NUM_THREADS_AT_IMPORT:
        values.append(omp_num_threads.partition(",")[0])
    return min((max(1, int(v)) for v in values if v.strip().isdecimal()), default=MAX_THREADS)


def count_usable_threads() -> int:
    return min(load_runtime().get_max_thread_count(), _read_cpu_quota(), _read_environment_limit())
