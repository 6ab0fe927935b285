"""Build the Cython drivers, and the microkernels once for each code path of the target CPU.

Environment switches, besides the usual CC, CFLAGS and LDFLAGS (which suffice to cross-compile or to sanitize):

    QUANTEMU_NO_OPENMP=1    build single-threaded even if the compiler has OpenMP
    QUANTEMU_SIMDE=1        compile the avx512 path with SIMDe, so that any CPU runs it; for tests
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("quantemu/_kernels")
HEADERS = sorted(str(path) for path in KERNELS.rglob("*.h"))

# These come after the user's CFLAGS, so nothing can make the compiler fuse or reorder a rounding.
EXACT = ["-fno-fast-math", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"]
MICROKERNEL = ["-std=gnu11", "-O3", "-fno-trapping-math", "-g1"]
# Each code path, and the flags that let the compiler use its instructions. One that the compiler refuses is left out.
PATHS = {
    "portable": [],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avxvnni": ["-mavx2", "-mfma", "-mf16c", "-mavxvnni"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mprefer-vector-width=512"],
    "neon": ["-march=armv8.2-a+dotprod", "-fno-schedule-insns"],  # GCC's early scheduling spills a tile's sums
}
PATH_PROBES = {
    "avx2": "int has_it = __AVX2__;",
    "avxvnni": '__asm__("{vex} vpdpbusd %ymm0, %ymm1, %ymm2");',  # the assembler may be older than the compiler
    "avx512": "int has_it = __AVX512VNNI__;",
    "neon": "int has_it = __ARM_FEATURE_DOTPROD;",
}
OPENMP_PROBE = "#include <omp.h>\nint main(void) { return omp_get_max_threads() < 1; }\n"


class BuildKernels(build_ext):
    def accepts(self, source: str, flags: list[str], *, link: bool = False) -> bool:
        """Try the compiler quietly: a refusal is an answer, not an error."""
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text(source)
            command = [
                *self.compiler.compiler_so,
                *([] if link else ["-c"]),
                probe,
                "-o",
                probe.with_suffix(""),
                *flags,
            ]
            return subprocess.run(command, capture_output=True).returncode == 0

    def usable_paths(self) -> dict[str, list[str]]:
        paths = {name: flags for name, flags in PATHS.items() if not flags or self.accepts(PATH_PROBES[name], flags)}
        if os.environ.get("QUANTEMU_SIMDE") == "1":
            paths["avx512"] = ["-DQUANTEMU_SIMDE", "-O1", "-Wno-psabi"]
        return paths

    def compile_path(self, name: str, flags: list[str]) -> str:
        source = str(KERNELS / "isa" / f"{name}.c")
        return self.compiler.compile([source], self.build_temp, extra_postargs=EXACT + MICROKERNEL + flags)[0]

    def build_extensions(self) -> None:
        runtime = next(extension for extension in self.extensions if extension.name.endswith(".runtime"))
        runtime.sources.append(str(KERNELS / "dispatch.c"))
        runtime.extra_link_args = ["-pthread"]

        linker_flags = os.environ.get("LDFLAGS", "").split()
        if os.environ.get("QUANTEMU_NO_OPENMP") != "1" and self.accepts(
            OPENMP_PROBE, ["-fopenmp", *linker_flags], link=True
        ):
            runtime.extra_compile_args = [*runtime.extra_compile_args, "-fopenmp"]
            runtime.extra_link_args.append("-fopenmp")
        else:
            print("warning: building quantemu without OpenMP; its kernels will use one thread", file=sys.stderr)

        paths = self.usable_paths()
        runtime.define_macros = runtime.define_macros + [(f"QUANTEMU_HAS_{name.upper()}", "1") for name in paths]
        if "-DQUANTEMU_SIMDE" in paths.get("avx512", []):
            runtime.define_macros.append(("QUANTEMU_SIMDE", "1"))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            runtime.extra_objects = list(pool.map(self.compile_path, paths, paths.values()))
        self.parallel = self.parallel or True
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=cythonize(
        Extension(
            "*",
            [str(KERNELS / "*.pyx")],
            include_dirs=[str(KERNELS), numpy.get_include()],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
            extra_compile_args=[*EXACT, "-O2", "-g1"],
            # Listing these makes a rebuild in place notice changed microkernels.
            depends=HEADERS + sorted(str(path) for path in (KERNELS / "isa").glob("*.c")),
        ),
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "cdivision": True, "embedsignature": True},
    ),
)
