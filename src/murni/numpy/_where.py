"""`where`, which is two functions under one name."""

from typing import Any

from murni.numpy import _choosing
from murni.numpy._masking import nonzero


def where(condition: Any, x: Any = None, y: Any = None, /, *, size: int | None = None, fill_value: Any = None) -> Any:
    """`x` where `condition` holds, else `y`. With neither, it is `nonzero(condition)`.

    The unselected side contributes exactly zero to a gradient, even where it is NaN or infinite.
    """
    if x is None and y is None:
        return nonzero(condition, size=size, fill_value=fill_value)
    if x is None or y is None or size is not None or fill_value is not None:
        raise ValueError("where takes either both x and y, or neither; size and fill_value go with neither.")
    return _choosing.where(condition, x, y)
