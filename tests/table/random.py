import numpy as np

from table import case, floats, ints

KEY = np.array([7, 42], np.uint32)
POSITIVE = floats(2, 3, low=0.3, high=4)


def data(function, library, *args, **kwargs):
    return library.random.key_data(function(*args, **kwargs))


def typed(function, library, key, *args, **kwargs):
    return library.random.key_data(function(library.random.wrap_key_data(key), *args, **kwargs))


def draw(name, *args, **kwargs):
    return case(f"random.{name}", KEY, *args, **kwargs)


def exact(name, *args, **kwargs):
    return draw(name, *args, tolerance=0, skip="grad", **kwargs)


COV = np.array([[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]], np.float32)

CASES = [
    case("random.key", np.array(-5, np.int32), via=data),
    case("random.PRNGKey", 2**31 + 9),
    case("random.key_data", KEY),
    case("random.wrap_key_data", ints(3, 2, dtype=np.uint32), via=data),
    case("random.key_impl", KEY, via=lambda function, library, key: function(key) == "threefry2x32", skip="jit"),
    case("random.key_dtype", via=lambda function, library: function() == library.random.key(0).dtype, skip="jit"),
    draw("clone", via=typed),
    draw("split"),
    draw("split", (2, 3), via=typed),
    draw("fold_in", np.array(-3, np.int32)),
    draw("fold_in", 2**32 - 1, via=typed),
    exact("bits", (3, 5)),
    exact("bits", (5,), np.uint8),
    exact("uniform", (4, 5)),
    draw("uniform", (2, 3), minval=floats(3, high=0), maxval=POSITIVE),
    exact("randint", (20,), -3, 1_000_000),
    exact("randint", (4, 3), ints(3), ints(4, 1, high=20, seed=1), np.int8),
    exact("permutation", 50),
    draw("permutation", floats(3, 5), axis=1),
    draw("permutation", floats(5, 3), independent=True),
    draw("choice", 9, (2, 3)),
    draw("choice", floats(2, 6, 3), (2, 2), replace=False, axis=1),
    draw("choice", floats(6), (8,), p=floats(6, low=0, high=1)),
    draw("choice", 6, (4,), replace=False, p=floats(6, low=0, high=1)),
    draw("bernoulli", floats(3, low=0, high=1), (5, 3)),
    draw("bernoulli", 0.3, (20,), mode="high"),
    draw("categorical", floats(4, 7)),
    draw("categorical", floats(7, 1), axis=0, shape=(2, 4)),
    draw("categorical", floats(2, 7), shape=(3, 2), replace=False),
    draw("normal", (50,)),
    draw("normal", (5,), np.complex64),
    draw("truncated_normal", floats(3, high=0), POSITIVE, (4, 2, 3), tolerance=1e-4),
    draw("gumbel", (9,)),
    draw("gumbel", (9,), mode="high"),
    draw("gumbel", (9,), mode="highest"),
    *(draw(name, (9,)) for name in ("cauchy", "exponential", "laplace", "logistic", "maxwell", "rademacher")),
    *(draw(name, POSITIVE, (2, 2, 3), tolerance=1e-4) for name in ("lognormal", "pareto", "rayleigh", "wald")),
    draw("weibull_min", POSITIVE, 1.5, (2, 3)),
    draw("triangular", -POSITIVE, 0.1, POSITIVE[::-1]),
    draw("double_sided_maxwell", floats(3), 2.0, (2,)),
    draw("geometric", floats(8, low=0.05, high=1)),
    *(draw(name, POSITIVE, (5, 2, 3), tolerance=1e-4) for name in ("gamma", "loggamma")),
    *(draw(name, 3.5, (4,)) for name in ("chisquare", "t")),
    draw("beta", 0.4, 2.5, (6,), tolerance=1e-4),
    draw("f", 3.0, 5.0, (4,), tolerance=1e-4),
    draw("dirichlet", POSITIVE, (4, 2), tolerance=1e-4),
    draw("generalized_normal", 1.5, (6,)),
    draw("ball", 3, shape=(4,)),
    draw("poisson", floats(12, low=0, high=10), skip="grad"),
    draw("poisson", 40, (12,)),
    draw("binomial", ints(12, high=100), floats(12, low=0, high=1), skip="grad"),
    draw("multinomial", 30, np.float32([0.2, 0.5, 0, 0.3]), shape=(3, 4), skip="grad"),
    draw("multivariate_normal", floats(2, 3), COV, (4, 2)),
    draw("orthogonal", 3, (2,), m=4),
]
