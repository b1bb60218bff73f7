import numpy as np

from table import bools, case, complexes, floats, ints

ANY, UNIT = floats(7, low=-4, high=4), floats(7, low=0.02, high=0.98)
POSITIVE, OTHER = floats(7, low=0.2, high=9), floats(7, low=0.2, high=9, seed=1)


def special(name, *args, tolerance=1e-4, **kwargs):
    return case(f"scipy.special.{name}", *args, tolerance=tolerance, **kwargs)


def by_last(function, library, *args):
    """JAX differentiates it by its last operand only."""
    return function(*map(library.lax.stop_gradient, args[:-1]), args[-1])


CASES = [
    case("lax.erf_inv", 2 * UNIT - 1),
    *(case(f"lax.{name}", ANY, tolerance=1e-4) for name in ("lgamma", "digamma", "bessel_i0e", "bessel_i1e")),
    case("lax.polygamma", 2.0, POSITIVE),
    case("lax.zeta", POSITIVE + 1, OTHER, skip="grad"),
    *(case(f"lax.{name}", POSITIVE, OTHER) for name in ("igamma", "igammac")),
    *(case(f"lax.{name}", POSITIVE, OTHER, skip="grad") for name in ("igamma_grad_a", "random_gamma_grad")),
    case("lax.betainc", POSITIVE, OTHER, UNIT, via=by_last),
    *(special(name, ANY) for name in ("erf", "erfc", "erfcx", "expit", "ndtr", "log_ndtr", "dawsn", "fresnel")),
    *(special(name, ANY) for name in ("gamma", "gammaln", "gammasgn", "digamma", "i0", "i0e", "i1", "i1e")),
    *(special(name, UNIT) for name in ("erfinv", "logit", "ndtri")),
    *(special(name, POSITIVE) for name in ("entr", "exp1", "expi", "factorial", "loggamma", "sici")),
    special("spence", np.float32([0.3, 0.8, 2.5, 7])),
    *(special(name, 2.5, OTHER) for name in ("gammainc", "gammaincc")),
    *(special(name, POSITIVE, OTHER) for name in ("beta", "betaln", "kl_div", "rel_entr")),
    *(special(name, POSITIVE, UNIT) for name in ("boxcox", "boxcox1p", "poch", "xlogy", "xlog1py")),
    special("loggamma", complexes(6) * 3, skip="grad"),
    special("wofz", complexes(6)),
    special("owens_t", ANY / 2, ANY[::-1]),
    special("betainc", POSITIVE, OTHER, UNIT, via=by_last),
    special("comb", ints(7, low=3, high=20), ints(7, low=-1, high=8, seed=1)),
    special("multigammaln", POSITIVE + 1, 3),
    special("polygamma", ints(7, high=4), POSITIVE),
    special("zeta", POSITIVE + 1, OTHER + 1),
    special("expn", 3, POSITIVE),
    special("hyp1f1", UNIT * 3, POSITIVE, ANY, tolerance=1e-3),
    special("hyp2f1", 0.5, 1.2, 2.5, UNIT - 0.3, tolerance=1e-3),
    special("bernoulli", 8),
    special("bessel_jn", POSITIVE + 8, v=3),
    special("sph_harm_y", np.int32([0, 2, 3, 3]), np.int32([0, -1, 1, 3]), UNIT[:4] * 3, ANY[:4], n_max=3),
    special("softmax", floats(3, 4)),
    special("log_softmax", floats(3, 4), axis=0),
    special("logsumexp", floats(3, 4) * 60),
    special("logsumexp", floats(3, 4), 1, floats(4), keepdims=True, return_sign=True),
    special("logsumexp", floats(3, 4), 0, where=bools(3, 4) | (np.arange(3)[:, None] == 0)),
    special("logsumexp", complexes(3, 4), 1),
]
