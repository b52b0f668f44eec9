"""Builds the compiled hot path and the simulator's shim. Metadata is in pyproject.toml.

CUDALY_BUILD chooses the form:
    (unset)    compile all that can be compiled; whatever fails is left out
    compiled   a failed compile is an error
    plain      build only the simulator's shim
"""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, CompileError

FORM = os.environ.get("CUDALY_BUILD", "")
if FORM not in ("", "compiled", "plain"):
    sys.exit(f"CUDALY_BUILD is {FORM!r}: set it to 'compiled' or 'plain', or leave it unset.")

SHIMS = ("cudaly.sim._native.libcuda", "cudaly.sim._native.libnvidia-ml", "cudaly.sim._torch.libcudaly_runtime")
DECLARATIONS = sorted(Path("cudaly").rglob("*.pxd"))
INLINED = ("cpython", "unchecked")
# Our flags come last and would win, so a level in CFLAGS takes the place of ours.
OPTIMIZATION = [] if any(flag.startswith("-O") for flag in os.environ.get("CFLAGS", "").split()) else ["-O3"]
FLAGS = [*OPTIMIZATION, "-g0", "-fno-plt", "-Wno-array-bounds"]
DIRECTIVES = {
    "language_level": 3,
    # C types come from the .pxd files alone. Taken from annotations, `int` would turn 1.5 into 1 and `str` would
    # refuse subclasses, so the two forms would behave differently.
    "annotation_typing": False,
    "auto_pickle": False,  # or Cython makes every handle's owner copyable
    "binding": False,  # the interpreter calls built-in methods faster than Cython's own function objects
    "embedsignature": True,
    "embedsignature.format": "clinic",
}


def shim() -> list[Extension]:
    if sys.platform != "linux":
        return []
    driver, nvml, runtime = SHIMS
    return [
        Extension(
            driver,
            [str(path) for path in sorted(Path("cudaly/sim/_native").glob("*.c")) if path.stem != "nvml"],
            depends=[str(path) for path in Path("cudaly/sim/_native").glob("*.h")],
            extra_link_args=["-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-pthread"],
        ),
        Extension(nvml, ["cudaly/sim/_native/nvml.c"], extra_link_args=["-Wl,-soname,libnvidia-ml.so.1"]),
        Extension(
            runtime,
            [str(path) for path in sorted(Path("cudaly/sim/_torch").glob("*.c"))],
            depends=["cudaly/sim/_native/shim.h"],
            extra_link_args=["-Wl,-Bsymbolic"],
        ),
    ]


def hot_path() -> list[Extension]:
    """One extension for each module that has a .pxd beside it, except those whose .pxd is all inline code."""
    if FORM == "plain":
        return []
    extensions = []
    for declarations in DECLARATIONS:
        if declarations.stem in INLINED:
            continue
        twin = declarations.with_suffix(".pyx")
        source = twin if twin.exists() else declarations.with_suffix(".py")
        name = ".".join(declarations.with_suffix("").parts)
        extensions.append(Extension(name, [str(source)], extra_compile_args=[] if sys.platform == "win32" else FLAGS))
    return extensions


def translate_to_c(extensions: list[Extension]) -> None:
    """Replace each extension's source with Cython's C.

    A .pxd that says "# no cycles" keeps its classes out of the garbage collector, which makes them cheaper to make.
    """
    from Cython.Build import cythonize
    from Cython.Compiler.Errors import PyrexError
    from Cython.Compiler.Options import get_directive_defaults

    get_directive_defaults()["no_gc"] = False  # lets a whole module have what is otherwise a class decorator

    # Cython does not follow cimports from one .pxd to the next, and a module built against an old layout crashes.
    changed = max(path.stat().st_mtime for path in DECLARATIONS)
    stale = any(path.stat().st_mtime < changed for path in Path("build/cython").rglob("*.c"))
    for extension in extensions:
        declarations = Path(extension.sources[0]).with_suffix(".pxd")
        directives = DIRECTIVES | {"no_gc": "# no cycles" in declarations.read_text()}
        try:
            (translated,) = cythonize(
                extension, build_dir="build/cython", compiler_directives=directives, force=stale, quiet=True
            )
        except PyrexError as error:
            raise CompileError(f"Cython could not translate {error}") from error
        extension.sources = translated.sources


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def get_ext_filename(self, fullname: str) -> str:
        # The shims are no Python modules: they keep the driver's file names.
        if any(fullname in (name, name.rpartition(".")[2]) for name in SHIMS):
            return os.path.join(*fullname.split(".")) + ".so.1"
        return super().get_ext_filename(fullname)

    def build_extensions(self) -> None:
        shims = [extension for extension in self.extensions if extension.name in SHIMS]
        modules = [extension for extension in self.extensions if extension.name not in SHIMS]
        built = []
        # Compiled modules call each other in C, so they are installed together or not at all.
        for group in filter(None, (shims, modules)):
            self.extensions = group
            try:
                if group is modules:
                    translate_to_c(modules)
                super().build_extensions()
            except (BaseError, CCompilerError) as error:
                if FORM == "compiled":
                    raise
                self.warn(f"leaving out {', '.join(e.name for e in group)}: {error}")
                for extension in group:
                    Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            else:
                built += group
        self.extensions = built


setup(ext_modules=shim() + hot_path(), cmdclass={"build_ext": BuildExtensions})
