"""The NumPy backend: each rule in a few lines, to read and to verify the kernels against.

It ignores floating-point errors, because callers turn NaN into errors that name the cause.
"""

from cgd._backends.reference.coordinate import create_coordinate_kernel
from cgd._backends.reference.gram import (
    apply_row_operations,
    compute_compensated_gradient,
    compute_design,
    compute_gram,
    compute_packed_gram,
    predict_terms,
)
from cgd._backends.reference.levels import (
    add_rows_by_code,
    count_components,
    count_level_pairs,
    multiply_cross_table,
    sum_by_level,
)
from cgd._backends.reference.linear import compute_loss, compute_loss_gradient, predict
from cgd._backends.reference.mlp import create_mlp_kernel, run_forward_pass
from cgd._backends.reference.moments import compute_moments
from cgd._backends.reference.sgd import create_sgd_kernel


def get_shortcuts() -> None:
    return None


def get_thread_limit() -> int:
    return 1


__all__ = [
    "add_rows_by_code",
    "apply_row_operations",
    "compute_compensated_gradient",
    "compute_design",
    "compute_gram",
    "compute_loss",
    "compute_loss_gradient",
    "compute_moments",
    "compute_packed_gram",
    "count_components",
    "count_level_pairs",
    "create_coordinate_kernel",
    "create_mlp_kernel",
    "create_sgd_kernel",
    "get_shortcuts",
    "get_thread_limit",
    "multiply_cross_table",
    "predict",
    "predict_terms",
    "run_forward_pass",
    "sum_by_level",
]
