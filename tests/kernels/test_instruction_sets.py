"""Instruction set selection and the fallback to the NumPy backend."""

from support.execution import run_python

from cgd._backends import machine


def test_cgd_isa_selects_instruction_set():
    for name in set(machine.find_built_instruction_sets()) & set(
        machine.load_runtime().get_instruction_sets()
    ):
        output = run_python("-c", "import cgd; cgd.show_config()", CGD_ISA=name)
        assert f"instruction set: {name} " in output


MISSING_KERNELS_SCRIPT = """
import sys, pytest
sys.modules["cgd._kernels.runtime"] = None
import cgd
with pytest.warns(RuntimeWarning, match="Using NumPy") as caught:
    assert [cgd.sum_squared_error([1], [3], [1]) for _ in range(2)] == [2, 2]
with pytest.raises(ImportError, match="pip install -e"):
    cgd.sum_squared_error([1], [3], [1], backend="cython")
cgd.show_config()
print(len(caught), "warning")
"""


def test_numpy_fallback_warns_once():
    output = run_python("-c", MISSING_KERNELS_SCRIPT)
    assert "backend: numpy" in output
    assert "1 warning" in output


def test_kernels_register_no_top_level_module_names():
    code = """
import sys, cgd
cgd.least_squares([[1.0], [2.0], [4.0]], [1, 2, 3])
print([name for name in ("runtime", "matrix", "products", "linear", "gram") if name in sys.modules])
"""
    assert run_python("-c", code).strip() == "[]"
