"""Fixtures and hooks shared by all tests."""

import gc
import os
import sys

import dask
import numpy as np
import pytest
from comparison import datasets

from cgd._backends import machine

pytest.register_assert_rewrite("support")
os.environ.setdefault("MPLBACKEND", "Agg")
SUPPORTED_INSTRUCTION_SETS = [
    name
    for name in machine.load_runtime().get_instruction_sets()
    if name in machine.find_built_instruction_sets()
]


@pytest.fixture(autouse=True)
def seed_global_generator():
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture(params=SUPPORTED_INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Parametrize a test over the instruction sets that are built and that the CPU supports."""
    monkeypatch.setattr(machine, "select_instruction_set", lambda: request.param)


@pytest.fixture(params=["cython", "numpy"])
def backend(request):
    return request.param


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collections, which would rescan them."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except datasets.NoDataError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def synchronous_scheduler():
    """Bypass any cluster, in tests of the task graph that run thousands of tasks."""
    with dask.config.set(scheduler="synchronous"):
        yield
