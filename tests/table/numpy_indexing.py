import numpy as np

from table import case, floats, ints

X, ROWS = floats(4, 3), floats(3, 3, seed=1)
INSIDE, STRAY = np.int32([3, -4, 1]), np.int32([5, -1, -6])


def at(name, **options):
    return lambda _, library, x, index, *values: getattr(x.at[index], name)(*values, **options)


def indexed(name, x, index, *values, **options):
    return case("numpy.ndarray", x, index, *values, via=at(name, **options))


CASES = [
    indexed("get", floats(3, 4, 5), (slice(None, None, -2), None, INSIDE, 2)),
    indexed("get", floats(4, 2, 5), (INSIDE[:, None], Ellipsis, ints(2, high=5))),
    indexed("get", X, STRAY, mode="clip"),
    indexed("get", X, STRAY, mode="fill", fill_value=9),
    indexed("get", ints(4), np.array(4, np.int32), mode="fill"),
    indexed("get", X, INSIDE, mode="fill", fill_value=0, wrap_negative_indices=False),
    *(indexed(name, X, INSIDE, ROWS) for name in ("set", "add", "subtract", "min", "max")),
    *(indexed(name, abs(X), INSIDE, ROWS, unique_indices=True) for name in ("multiply", "divide", "power")),
    indexed("add", X, (np.int32([1, 1, 2]), slice(1, None)), floats(2)),
    indexed("add", X, STRAY, ROWS, mode="drop"),
    indexed("add", X, STRAY, ROWS, mode="clip"),
    indexed("set", X, np.array(4, np.int32), floats(3), mode="drop"),
    indexed("set", X, (slice(None, None, -2), np.array(-1, np.int32)), floats(2)),
    indexed("add", X, (slice(1, 3), 0), floats(2)),
    case("numpy.take", X, ints(2, 2, high=3), 1),
    *(case("numpy.take", X, STRAY, 0, mode=mode) for mode in ("clip", "wrap", "fill")),
    case("numpy.take_along_axis", X, ints(4, 2, low=-3, high=3), 1),
    case("numpy.take_along_axis", X, STRAY[None], 0, mode="fill"),
    case("numpy.put_along_axis", X, ints(4, 1, high=3), floats(4, 1), 1, inplace=False),
    case("numpy.put", X, np.int32([13, 0, -2]), floats(2), mode="wrap", inplace=False),
]
