import numpy as np

from table import bools, case, complexes, floats, ints
from table.numpy_elementwise import each

X, MASK = floats(2, 3, 4), np.array([True, False, True, True])
HOLES = np.where(np.arange(24).reshape(2, 3, 4) % 5 == 0, np.float32("nan"), X)

CASES = [
    *each("sum prod max min amax amin mean var std ptp average count_nonzero", X, axis=(0, -1), keepdims=True),
    *each("sum prod max", X, axis=2, where=MASK, initial=0.5),
    *each("sum prod mean cumulative_sum", ints(5, high=100, dtype=np.int8)),
    *each("cumsum", ints(5, high=25, dtype=np.int8)),  # It stays int8, and raises where JAX's wraps.
    *each("all any sum", bools(3, 4), axis=1),
    *each("mean var", X, axis=-1, where=MASK),
    *each("var max", complexes(3, 4), axis=0, skip="grad"),
    *each("argmax argmin cumsum cumprod", X, axis=1),
    *each("argmax cumsum", X),
    *each("cumulative_sum cumulative_prod", X, axis=-1, include_initial=True),
    *each("nansum nanprod nanmax nanmin nanmean nanvar nanstd nanargmax nanargmin nancumsum nancumprod", HOLES, axis=2),
    case("numpy.sum", floats(0, 3), axis=0),
    case("numpy.sum", X, dtype=np.int32),
    case("numpy.std", X, axis=1, ddof=1),
    case("numpy.var", X, axis=1, mean=floats(2, 1, 4), correction=1),
    case("numpy.average", X, axis=(2, 0), weights=floats(4, 2, low=0.5), returned=True),
    case("numpy.argmin", X, keepdims=True),
]
