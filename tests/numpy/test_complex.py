"""Complex elementary functions near the axes and branch cuts, and with tiny, huge and infinite parts."""

import mpmath
import numpy as np
import pytest

import murni
import murni.numpy as mnp

CIRCULAR = ["sin", "cos", "tan", "arcsin", "arccos", "arctan"]
NAMES = ["sqrt", "exp", "log", "log2", *CIRCULAR, *(f"{name}h" for name in CIRCULAR), "abs", "sign"]


def grid(sizes, dtype):
    parts = np.concatenate([sizes, np.negative(sizes)])
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


@pytest.mark.parametrize(
    ("dtype", "extremes"), [(np.complex64, [1e-44, 1e-30, 89, 1e30, 3e38]), (np.complex128, [1e-200, 710, 1.7e308])]
)
def test_each_compiled_part_is_accurate(dtype, extremes):
    z, info = (
        grid([0, 1e-12, 1e-6, 0.6, 0.8, 0.9999, 1, 1.0001, 2, 30, 1e12, np.inf, *extremes], dtype),
        np.finfo(dtype),
    )
    results = murni.jit(lambda z: [getattr(mnp, name)(z) for name in NAMES])(mnp.asarray(z, dtype))
    for name, found in zip(NAMES, results):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(z.astype(np.clongdouble)).astype(dtype)
        defined = ~np.isnan(expected)
        assert np.isnan(found)[~defined].all(), name
        for part in (np.real, np.imag):
            ours, theirs = part(np.asarray(found))[defined], part(expected)[defined]
            np.testing.assert_allclose(ours, theirs, 16 * info.eps, 4 * info.tiny, err_msg=name)


@pytest.mark.parametrize("run", [lambda f: f, murni.jit], ids=["eager", "jit"])
def test_overflow_leaves_no_nan(run):
    z = np.complex64([np.inf, 100, -200 + 1j])
    np.testing.assert_array_equal(run(mnp.expm1)(z), [np.inf, np.inf, -1])
    np.testing.assert_array_equal(run(murni.lax.logistic)(z[1:]), [1, 0])
    np.testing.assert_allclose(run(mnp.sign)(np.complex64(3e38 + 3e38j)), (1 + 1j) / np.sqrt(2), 1e-6)


@pytest.mark.parametrize("name", ["tan", "asin", "acos", "atan", "asinh", "acosh", "atanh"])
def test_slopes_on_both_sides_of_the_cuts(name):
    z = grid([0, 0.5, 3, 20] + [1e25] * (name not in ("tan", "atan", "atanh")), np.complex64)
    found = murni.jvp(getattr(murni.lax, name), (mnp.asarray(z),), (mnp.ones_like(z),))[1]
    with mpmath.workdps(120):
        nudged = [mpmath.mpc(*(float(v) or np.copysign(1e-40, float(v)) for v in (w.real, w.imag))) for w in z]
        expected = [complex(mpmath.diff(getattr(mpmath, name), w, h=mpmath.mpf(1e-45))) for w in nudged]
    np.testing.assert_allclose(found, expected, 1e-5)


def test_loops_take_complex_constants_carries_and_sequences_among_real_ones():
    def function(z, x):
        def step(state, item):
            return (state[0] + abs(item[1]), state[1] * z[0] + item[0]), (state[1] * x[0], state[0])

        (total, last), (stack, _) = murni.lax.scan(step, (x[0], z[1]), (x, z))
        return stack, murni.lax.while_loop(
            lambda s: abs(s[0]) > s[1] / 99, lambda s: (s[0] * z[2], s[1]), (last, total)
        )

    z, x = mnp.asarray([0.5 + 1j, 2 - 1j, 0.3j, -1]), mnp.asarray([1.0, 2, 3, 4])
    with murni.disable_jit():
        expected = murni.tree.leaves(function(z, x))
    for ours, theirs in zip(murni.tree.leaves(murni.jit(function)(z, x)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5)
