"""Element types, and the conversion of inputs that compiled code cannot read as they are."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorlift._errors import InputError

_NUMPY_PREFIXES = {"f": "float", "i": "int", "u": "uint", "c": "complex", "bf": "bfloat"}
_ONNX_NAMES = {"float32": "float", "float64": "double"}


def _numpy_name(element: str) -> str:
    """`f32` is `float32`. `bool` and narrow formats such as `float8_e5m2` keep their names."""
    prefix = element.rstrip("0123456789")
    return _NUMPY_PREFIXES.get(prefix, prefix) + element[len(prefix) :]


def numpy_dtype(element: str) -> np.dtype[Any]:
    name = _numpy_name(element)
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # Slow to import, and seldom needed.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def onnx_type(element: str) -> str:
    """A tensor's type as ONNX Runtime spells it."""
    name = _numpy_name(element)
    return f"tensor({_ONNX_NAMES.get(name, name.replace('_', ''))})"


def convert(value: Any, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A row-major array of `dtype`.

    A value with an element type of its own must have that one, since a silent cast would hide a
    mistake. Python's numbers and lists take it, provided that no integer changes.
    """
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input `{name}` is not an array: {error}") from error
    if array.dtype.newbyteorder("=") == dtype:
        return np.asarray(array, dtype, order="C")
    if isinstance(value, np.generic) or not isinstance(value, list | tuple | int | float | complex):
        found = type(value).__name__ if array.dtype.kind in "OSU" else array.dtype.name
        raise InputError(f"input `{name}` must be {dtype.name}, but is {found}")

    if array.dtype.kind in "biuf" + dtype.kind:
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype, order="C")
        if not dtype.name.startswith(("int", "uint", "bool")) or np.array_equal(converted, array):
            return converted
    raise InputError(f"input `{name}` holds values that are not {dtype.name}")
