"""Segment reductions, image resampling, and `ravel_pytree`."""

import numpy as np

from table import case, floats, ints

ROWS, IDS, IMAGE = floats(6, 2), np.int32([2, 0, -1, 2, 7, 0]), floats(2, 7, 4)


def there_and_back(ravel, _, tree):
    flat, unravel = ravel(tree)
    return flat, unravel(flat)


CASES = [
    *(case(f"ops.segment_{kind}", ROWS, IDS, 4) for kind in ("sum", "max", "min")),
    case("ops.segment_prod", ints(6, 2), IDS, 4),
    case("ops.segment_sum", ROWS, IDS, 4, mode="clip"),
    case("ops.segment_sum", ROWS, IDS, skip="jit"),
    *(case("image.resize", IMAGE, (2, 3, 9), method) for method in ("nearest", "linear", "cubic", "lanczos3", "area")),
    *(case("image.resize", IMAGE, (2, 3, 9), method, False) for method in ("lanczos5", "cubic-pytorch")),
    case("image.resize", ints(3, 4, dtype=np.uint8), (5, 2), "bilinear"),
    case(
        "image.scale_and_translate",
        *(IMAGE, (2, 5, 6), (1, 2), np.float32([0.63, 1.7]), np.float32([1.13, -0.4]), "cubic"),
        tolerance=2e-4,
    ),
    case(
        "image.scale_and_translate",
        floats(6),
        (9,),
        (0,),
        np.float32([0.7]),
        np.float32([3.2]),
        "cubic-pytorch",
        False,
        skip="grad",
    ),
    case("flatten_util.ravel_pytree", {"w": ROWS, "b": [floats(), ints(2)]}, via=there_and_back),
]
