"""Translates between NumPy's element types and DLPack's."""

import importlib

import numpy as np

from cudaly._array.interop.dlpack_abi import DLDataType

# DLPack's type codes, in order, under the names that NumPy and ml_dtypes use.
_FAMILIES = ("int", "uint", "float", "handle", "bfloat", "complex", "bool")  # these take a number of bits
_SMALL_FLOATS = (
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)

_OF_NUMPY = {
    f"{family}{bits}": (_FAMILIES.index(family), bits, 1)
    for family, sizes in [
        ("int", (8, 16, 32, 64)),
        ("uint", (8, 16, 32, 64)),
        ("float", (16, 32, 64)),
        ("complex", (64, 128)),
    ]
    for bits in sizes
} | {"bool": (_FAMILIES.index("bool"), 8, 1)}

# Types of less than a byte are left out: DLPack packs them, and ml_dtypes pads them.
_OF_ML_DTYPES = {"bfloat16": (_FAMILIES.index("bfloat"), 16, 1)} | {
    name: (code, 8, 1) for code, name in enumerate(_SMALL_FLOATS, len(_FAMILIES)) if name.startswith("float8")
}

_ELEMENTS = {np.dtype(name): element for name, element in _OF_NUMPY.items()}
_DTYPES = {element: dtype for dtype, element in _ELEMENTS.items()}
_ML_NAMES = {element: name for name, element in _OF_ML_DTYPES.items()}


def is_standard(dtype: np.dtype[np.generic]) -> bool:
    """Whether this is one of NumPy's own types that a GPU has too."""
    return dtype in _ELEMENTS


def element_of(dtype: np.dtype[np.generic]) -> DLDataType | None:
    return _ELEMENTS.get(dtype) or _OF_ML_DTYPES.get(dtype.name)


def dtype_of(element: DLDataType) -> np.dtype[np.generic]:
    dtype = _DTYPES.get(element)
    if dtype is not None:
        return dtype
    name = _ML_NAMES.get(element)
    if name is None:
        raise lacking(_name_of(element))
    try:
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
    except (ImportError, AttributeError):
        raise BufferError(
            f"Could not import an array of {name}: NumPy lacks that type. Install or upgrade ml_dtypes."
        ) from None
    return np.dtype(scalar)


def lacking(name: str) -> BufferError:
    return BufferError(
        f"Could not import an array of {name}: cudaly has no such element type. "
        "Convert it, or view it as integers, in the library that made it."
    )


def _name_of(element: DLDataType) -> str:
    code, bits, lanes = element
    if code < len(_FAMILIES):
        name = f"{_FAMILIES[code]}{bits}"
    elif code - len(_FAMILIES) < len(_SMALL_FLOATS):
        name = _SMALL_FLOATS[code - len(_FAMILIES)]
    else:
        name = "unknown"
    return f"{name}{'' if lanes == 1 else f'x{lanes}'} (DLPack code {code}, {bits} bits)"
