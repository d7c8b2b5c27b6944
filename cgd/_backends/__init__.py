"""The choice of backend."""

import functools

import numpy as np

from cgd._backends import compiled, machine
from cgd._backends.protocol import Backend
from cgd._exceptions import emit_warning
from cgd._validation import raise_invalid_parameter, validate_choice
lazy from cgd._backends import reference


@functools.cache
def _get_load_error() -> ImportError | None:
    try:
        machine.select_instruction_set()
    except ImportError as error:
        return ImportError(
            f"cgd's compiled kernels did not load ({error}). In a clone, build them in place with "
            "`pip install -e .`, since the cgd/ directory hides any installed copy."
        )
    return None


@functools.cache
def _warn_of_fallback() -> None:
    emit_warning(f"{_get_load_error()} Using NumPy, which is much slower.", RuntimeWarning)


def get_backend(name: str, n_jobs: int | None) -> Backend:
    if n_jobs is not None and (not isinstance(n_jobs, int | np.integer) or n_jobs == 0):
        raise_invalid_parameter("n_jobs", "None or an integer other than 0", n_jobs)
    if name != "auto":
        validate_choice("backend", name, ("auto", "cython", "numpy"))
    if name != "numpy":
        error = _get_load_error()
        if error is None:
            return compiled.CompiledBackend(n_jobs)
        if name == "cython":
            raise error
        _warn_of_fallback()
    return reference


def show_config() -> None:
    """Print the backend, instruction set, OpenMP state and number of threads in use."""
    if _get_load_error():
        print(f"backend: numpy\nreason: {_get_load_error()}\nOpenMP: no\nthreads: 1")
        return
    built = ", ".join(machine.find_built_instruction_sets())
    print(f"backend: cython\ninstruction set: {machine.select_instruction_set()} (built: {built})")
    print(f"OpenMP: {'yes' if machine.load_runtime().HAS_OPENMP else 'no, built without it'}")
    print(f"threads: {machine.count_usable_threads()}")
