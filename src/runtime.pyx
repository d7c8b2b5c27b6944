"""Workspace, threads, sampling and CPU detection. Built once, for the baseline instruction set."""

cimport platform

include "runtime/arrays.pxi"
include "runtime/contention.pxi"
include "runtime/tasks.pxi"
include "runtime/sampling.pxi"

platform.register_fork_handler()

HAS_OPENMP = platform.HAS_OPENMP


def get_instruction_sets():
    """Return the sets that the processor and the system support, slowest first."""
    return ["baseline"] + ["avx2"] * platform.has_avx2() + ["avx512"] * platform.has_avx512()


def count_partitions(isize row_count, isize row_work, isize sum_count):
    """Return the number of threads that a pass of this shape can use."""
    cdef RowReduction task = RowReduction()
    task.partition_rows(row_count, 256, row_work, sum_count, 1)
    return task.partition_count


def get_max_thread_count():
    """Return OpenMP's limit, which follows affinity, OMP_NUM_THREADS and threadpoolctl."""
    return platform.get_thread_limit()
