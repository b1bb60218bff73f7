import numpy as np

from table import case, floats, ints

X, LEVELS = floats(6, low=-1, high=4), floats(6, low=0.05, high=0.95)
TAILS = "logpdf pdf cdf sf logcdf logsf"
COV = np.array([[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]], np.float32)
SIMPLEX = np.float32([[0.2, 0.1], [0.5, 0.6]])
COUNTS = np.int32([-1, 0, 1, 2, 5, 9])


def family(name, functions, points, *parameters, **kwargs):
    """JAX is slow to compile these, so the functions that follow from others are called at one fixed point."""
    cases = []
    for kind in functions.split():
        args = [LEVELS if kind in ("ppf", "isf") else points, *parameters]
        if kind not in ("logpdf", "logpmf", "cdf") and points.ndim == 1 and all(np.ndim(x) == 0 for x in parameters):
            args = [np.ravel(x)[np.size(x) // 2].item() for x in args]
        cases.append(case(f"scipy.stats.{name}.{kind}", *args, tolerance=1e-4, **kwargs))
    return cases


def estimate(function, library, dataset, weights, points):
    kde = function(dataset, "silverman", weights)
    return kde(points), kde.integrate_kde(kde), kde.integrate_gaussian(points[:, 0], kde.covariance)


def shape(value):
    return np.array(value, np.float32)


CASES = [
    *family("norm", f"{TAILS} ppf isf", X, shape(0.5), shape(1.5)),
    *family("cauchy", f"{TAILS} ppf isf", X, 0.5, 1.5),
    *family("logistic", "logpdf pdf cdf sf ppf isf", X, 0.5, 1.5),
    *family("laplace", "logpdf pdf cdf", X, loc=0.5, scale=1.5),
    *family("uniform", "logpdf pdf cdf ppf", X, 0.5, 2),
    *family("expon", f"{TAILS} ppf", X + 2, 0.5, 1.5),
    *family("gumbel_l", f"{TAILS} ppf", X, 0.5, 2.5),
    *family("gumbel_r", f"{TAILS} ppf", X, 0.5, 2.5),
    *family("pareto", f"{TAILS} ppf", X + 4, shape(2.5), 0.5, 1.5),
    *family("gamma", TAILS, X + 2, 2.5, 0.5, 1.5),
    *family("chi2", TAILS, X + 2, 3),
    *family("beta", TAILS, LEVELS, 2.5, 1.5),
    *family("truncnorm", TAILS, X, -1.5, 3, 0.5, 1.5),
    *family("t", "logpdf pdf", X, shape(3.5), 0.5, 1.5),
    *family("gennorm", "logpdf pdf cdf", X, 1.5),
    *family("vonmises", "logpdf pdf", X, shape(2)),
    *family("wrapcauchy", "logpdf pdf", X + 1, shape(0.3)),
    *family("bernoulli", "logpmf pmf cdf ppf", COUNTS, shape(0.3)),
    *family("binom", "logpmf pmf", COUNTS, 6, shape(0.3)),
    *family("nbinom", "logpmf pmf", COUNTS + 1, 4, shape(0.3), 1),
    *family("betabinom", "logpmf pmf", COUNTS[1:-1], 6, 1.5, 2.5),
    *family("geom", "logpmf pmf", COUNTS, shape(0.3)),
    *family("poisson", "logpmf pmf cdf", COUNTS[1:], shape(2.5)),
    case("scipy.stats.poisson.entropy", np.float32([0.5, 7, 40]), tolerance=1e-3),
    *family("multivariate_normal", "logpdf pdf", floats(4, 3), floats(3), COV),
    *family("multivariate_normal", "logpdf", floats(3), floats(2, 3), np.stack([COV, 2 * COV])),
    *family("multivariate_normal", "logpdf", floats(4, 3), floats(3), 2.0),
    *family("dirichlet", "logpdf pdf", SIMPLEX, np.float32([1.5, 2, 0.7])),
    *family("multinomial", "logpmf pmf", np.int32([1, 0, 4]), 5, np.float32([0.2, 0.3, 0.5])),
    case("scipy.stats.mode", ints(9, 4, high=4)),
    case("scipy.stats.mode", ints(3, 4, high=4), None, keepdims=True),
    *(case("scipy.stats.rankdata", ints(3, 6, high=4), method, axis=1) for method in ("average", "dense", "ordinal")),
    case("scipy.stats.sem", floats(5, 3)),
    case("scipy.stats.gaussian_kde", floats(2, 7), floats(7, low=0.5), floats(2, 3), via=estimate, tolerance=1e-4),
]
