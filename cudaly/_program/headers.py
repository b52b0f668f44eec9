"""The headers that cudaly ships, the names that need none, and what to say about what NVRTC cannot have."""

import re
from collections.abc import Sequence
from pathlib import Path

from cudaly._driver import nvrtc

FOLDER = str(Path(__file__).with_name("include"))
"""It is searched last, so that a user's own header of the same name wins."""

# nvcc includes these in every source. Each name is read from a `#define` or `typedef` on a line of its own.
_IMPLICIT_C = ("stddef.h", "stdint.h", "limits.h", "math.h", "stdlib.h", "sys/types.h")
# nvcc has these too, or they come with most other C++ headers. The first that has a name supplies it.
_IMPLICIT_CPP = (
    "cstddef",
    "cstdint",
    "cmath",
    "cstdlib",
    "cstring",
    "type_traits",
    "limits",
    "utility",
    "algorithm",
    "iosfwd",
)
_BY_SYSTEM = """
#define LONG_MAX ((long)(~0UL >> 1))
#define LONG_MIN (-(long)(~0UL >> 1) - 1)
#define ULONG_MAX (~0UL)
#define CHAR_MAX ((char)-1 < 0 ? 127 : 255)
#define CHAR_MIN ((char)-1 < 0 ? -128 : 0)
"""
_TYPES, _PROMOTE, _NO_HOST = "cudaly/implicit.h", "cudaly/promote.h", "cudaly/no_host.h"
_FIRST = "--pre-include="

_UNDEFINED = re.compile(r'error[^:\n]*: (?:identifier|the global scope has no) "(\w+)"')
_NOT_IN_STD = re.compile(r'error[^:\n]*: namespace "std" has no member "(\w+)"')
_AMBIGUOUS = re.compile(r'error[^:\n]*: more than one instance of overloaded function "(\w+)"')
_UNMARKED, _MARKED = "Consider using -default-device", "explicitly marked as a __host__"

_GUARD = "put it between `#ifndef __CUDACC_RTC__` and `#endif`"
_ADVICE = {
    # NVRTC reads headers itself, so only the source's own mark can be taken off.
    "\ufeff": "NVRTC cannot read a header that starts with a byte order mark. Save it as UTF-8 without one.",
    r'in JIT mode|device-side kernel launch|identifier "(?:cuda[A-Z]\w+|exit|fopen|s?rand|time)"|function "cuda[A-Z]': (
        "NVRTC compiles only device code. If this is host code, such as a main that calls the runtime or "
        f"launches with <<<>>>, {_GUARD}. nvcc still compiles it there."
    ),
    r'identifier "(?:FLT|DBL)_': "Include <float.h> for the limits of float and double.",
    r"thrust/[^\n]*error|open source file \"thrust/": (
        "Most of Thrust is for the host. In a kernel, use <algorithm>, <numeric>, <complex> or CUB's block and "
        f"warp headers, such as <cub/block/block_reduce.cuh>. If only host code needs the #include, {_GUARD}."
    ),
    r'(?:no member|identifier) "(?:cout|cerr|endl|fprintf|stderr)"': "A kernel has no streams. Print with printf.",
    r'(?:no member|identifier) "(?:vector|string|map|unordered_map|set)"': (
        "The containers that allocate are for the host. In a kernel, use std::array or a pointer parameter."
    ),
    r'open source file "curand_kernel\.h"': (
        "cuRAND's device API comes with a CUDA toolkit or with pip install 'cuda-toolkit[curand]'. Pass -I with "
        "the folder that has curand_kernel.h."
    ),
    r'open source file "(?:cu(?:blas|fft|rand|sparse|solver|dnn)(?!_kernel)\w*|nccl)\.h"|cublas_api\.h\(\d+\): error': (
        "A kernel cannot call that library. Call it from Python, as through nvmath-python or CuPy. If only host "
        f"code needs the #include, {_GUARD}. The part of cuRAND for kernels is <curand_kernel.h>."
    ),
    r'open source file "(?:torch|ATen|c10|pybind11)/': (
        "torch's and pybind11's headers are for the host. Let the kernel take pointers, and pass it tensors from "
        f"Python. If only host code needs the #include, {_GUARD}."
    ),
}


def compile_source(
    source: bytes, file_name: str, options: Sequence[str], names: Sequence[str] = ()
) -> tuple[nvrtc.Output, list[str]]:
    """Compile, with the names that nvcc provides without an #include. Also returns the headers that they came from.

    A source may define such names itself, in any way. So only those that a compilation finds missing are supplied,
    and by options, which leave the line numbers alone.
    """
    logs = ""
    supplied: list[str] = []
    while not (output := nvrtc.compile_source(source, file_name, [*supplied, *options], names)).succeeded:
        logs += output.log
        if (wanted := _supply(logs)) == supplied:
            break
        supplied = wanted
    read = [str(Path(FOLDER, header)) for header in _IMPLICIT_C] if supplied else []
    return output, read + [option.removeprefix(_FIRST) for option in supplied if option.startswith(_FIRST)]


def _supply(log: str) -> list[str]:
    """The options that fix what nvcc would not have complained of."""
    macros, types, members = _implicit_names()
    undefined = sorted(set(_UNDEFINED.findall(log)))
    options = [f"--define-macro={macros[name]}" for name in undefined if name in macros]
    first = sorted({members[name] for name in _NOT_IN_STD.findall(log) if name in members})
    if any(members.get(name) == "cmath" for name in _AMBIGUOUS.findall(log)):
        first.append(_PROMOTE)
    if typedefs := " ".join(types[name] for name in undefined if name in types):
        options.append(f"--define-macro=CUDALY_IMPLICIT_TYPES={typedefs}")
        first.append(_TYPES)
    if _MARKED in log:
        first.insert(0, _NO_HOST)
    # Host code is compiled for the device, and dropped if no kernel calls it. <cuda.h> needs this too.
    if _MARKED in log or _UNMARKED in log:
        options.append("--device-as-default-execution-space")
    return [*options, *(f"{_FIRST}{Path(FOLDER, header)}" for header in first)]


def _implicit_names() -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    """By name: each macro as `-D` takes it, each typedef, and the header of each member of `std`."""
    text = "".join(Path(FOLDER, header).read_text() for header in _IMPLICIT_C)
    # The limits of `long` and `char` depend on the system.
    text = re.sub(r"(?s)#if.*?#endif", "", text) + _BY_SYSTEM
    macros = {
        name: f"{name}{rest.replace(' ', '')}={value}"
        for name, rest, value in re.findall(r"#define (\w+)(\(.*?\))? (.+)", text)
    }
    types = {name: line for line, name in re.findall(r"(typedef .* (\w+);)", text)}
    members: dict[str, str] = {}
    for header in reversed(_IMPLICIT_CPP):
        members |= dict.fromkeys(re.findall(r"(\w+);", Path(FOLDER, header).read_text()), header)
    return macros, types, members


def advice(log: str, cuda_folders: Sequence[str]) -> list[str]:
    """Paragraphs to follow the log of a source that did not compile."""
    notes = [note for sign, note in _ADVICE.items() if re.search(sign, log)]
    absent = re.findall(r'open source file "([^"]+)"', log)
    missing = nvrtc.missing_headers(cuda_folders)
    if lacking := [each for each in missing if any(name.startswith(each.prefixes) for name in absent)]:
        notes.append(
            f"These CUDA headers were not found: {'; '.join(each.description for each in lacking)}. Install them "
            f"with: {nvrtc.install_command()}, or set CUDA_HOME to a toolkit of CUDA {nvrtc.major()}."
        )
    return notes
