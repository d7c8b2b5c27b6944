"""Translates each module in src/ once, and compiles it for each instruction set and precision.

CGD_BUILD_ISA=avx2 builds only the named sets, CGD_BUILD_OPENMP=0 builds without threads, and
CGD_BUILD_CHECKED=1 adds bounds checks, AddressSanitizer and UBSan.
"""

import os
import re
import sysconfig
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

PACKAGE = "cgd._kernels"
SHARED_MODULES = ["mlp", "sgd", "products", "matrix", "linear"]
MODULES_BY_BITS = {64: [*SHARED_MODULES, "gram", "moments"], 32: SHARED_MODULES}
ALL_MODULES = ["runtime", *MODULES_BY_BITS[64]]

AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
INSTRUCTION_SETS = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512}

# Compile and link flags: GCC and Clang first, then Apple's Clang with libomp.
OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]

IS_CHECKED = os.environ.get("CGD_BUILD_CHECKED") == "1"
SANITIZERS = ["-fsanitize=address,undefined,bounds", "-fno-sanitize-recover=all"] * IS_CHECKED
FLAGS = ["-O1", "-g"] if IS_CHECKED else ["-O3", "-g0"]
FLAGS += ["-fno-wrapv", "-fno-math-errno", "-ffp-contract=fast", "-fno-strict-aliasing"]
FLAGS += ["-falign-loops=64", "-Wno-psabi", "-Wno-unused-function", *SANITIZERS]


def write_if_changed(path, text):
    """Keep the modification time of an unchanged file, so that it triggers no rebuild."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def translate_modules():
    """Return the C source of each module."""
    extensions = cythonize(
        [Extension(name, [f"src/{name}.pyx"]) for name in ALL_MODULES],
        # Cython does not regenerate C when only a directive changes.
        build_dir="build/c-checked" if IS_CHECKED else "build/c",
        include_path=["src"],
        compiler_directives={
            "language_level": 3,
            "boundscheck": IS_CHECKED,
            "wraparound": False,
            "cdivision": True,
            "cpow": True,
            "auto_pickle": False,
            "binding": False,
        },
    )
    return {module.name: Path(module.sources[0]).read_text() for module in extensions}


def create_extension(name, source, suffix="", flags=()):
    """Name a module `name` + `suffix`, and point its cimports at the modules of that suffix."""

    def qualify_import(match):
        return f'PyImport_ImportModule("{PACKAGE}.{match[1]}{suffix * (match[1] != "runtime")}")'

    siblings = "|".join(ALL_MODULES)
    source = re.sub(rf'PyImport_ImportModule\("({siblings})"\)', qualify_import, source)
    # Cython also registers a module under the name of its source file, which is not unique.
    source = source.replace(f'(modules, "{name}"', f'(modules, "{PACKAGE}.{name}{suffix}"')
    path = Path("build", "variants", f"{name}{suffix}.c")
    write_if_changed(path, source.replace(f"PyInit_{name}(", f"PyInit_{name}{suffix}("))
    return Extension(
        f"{PACKAGE}.{name}{suffix}",
        [str(path)],
        depends=["src/simd.h", "src/platform.h"],
        include_dirs=["src", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=[*SANITIZERS],
    )


def create_extensions():
    sources = translate_modules()
    requested = os.environ.get("CGD_BUILD_ISA", ",".join(INSTRUCTION_SETS)).split(",")
    return [
        create_extension(
            name,
            sources[name],
            f"_{isa}_{bits}",
            [*INSTRUCTION_SETS[isa], f"-DBUILD_FLOAT32={bits == 32:d}"],
        )
        for bits, names in MODULES_BY_BITS.items()
        for name in names
        for isa in requested
    ] + [create_extension("runtime", sources["runtime"])]


class BuildKernels(build_ext):
    def can_link_openmp(self, compile_flags, link_flags):
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "probe.c")
            source.write_text(
                "#include <omp.h>\nint main(void) { return !omp_get_max_threads(); }\n"
            )
            try:
                objects = self.compiler.compile(
                    [str(source)], directory, extra_postargs=compile_flags
                )
                self.compiler.link_executable(
                    objects, "probe", directory, extra_postargs=link_flags
                )
            except CompileError, LinkError:
                return False
        return True

    def build_extensions(self):
        choices = [] if os.environ.get("CGD_BUILD_OPENMP") == "0" else OPENMP_FLAGS
        compile_flags, link_flags = next((f for f in choices if self.can_link_openmp(*f)), ([], []))
        if not compile_flags:
            self.warn("building without OpenMP: the kernels will run on one thread")
        for module in self.extensions:
            if module.name == f"{PACKAGE}.runtime":  # the only module that starts threads
                module.extra_compile_args += compile_flags
                module.extra_link_args += link_flags
            self.track_flags(module)
        self.parallel = self.parallel or True
        super().build_extensions()

    def track_flags(self, module):
        """Make `module` depend on a file of its flags: setuptools compares only file times."""
        flags = [*self.compiler.compiler_so, *module.extra_compile_args, *module.extra_link_args]
        flags_file = Path("build", "flags", module.name)
        write_if_changed(flags_file, " ".join(flags))
        module.depends = [*module.depends, str(flags_file)]

    def run(self):
        super().run()
        # Import selects the fastest instruction set, even if an earlier build left it there.
        names = {module.name for module in self.extensions}
        for root in [self.build_lib, "."] if self.inplace else [self.build_lib]:
            for path in Path(root).glob("cgd/_kernels/*.so"):
                if f"{PACKAGE}.{path.name.partition('.')[0]}" not in names:
                    path.unlink()


setup(cmdclass={"build_ext": BuildKernels}, ext_modules=create_extensions())
