"""Rotations, interpolation on grids and vector quantisation, against SciPy and finite differences."""

import itertools
import warnings

import numpy as np
import pytest
import scipy.cluster.vq
import scipy.interpolate
import scipy.spatial.transform as theirs
from numpy.testing import assert_allclose, assert_array_equal

import murni
import murni.numpy as jnp
from murni.scipy.cluster.vq import vq
from murni.scipy.interpolate import RegularGridInterpolator
from murni.scipy.spatial.transform import Rotation, Slerp

SEQUENCES = ["".join(s) for s in itertools.product("xyz", repeat=3) if s[0] != s[1] != s[2]]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def wide(x):
    return jnp.asarray(x, jnp.float64)


QUATERNIONS = np.vstack([normal(20, 4), np.eye(4), -np.eye(4), [[1e-9, 0, 0, 1], [0.03, 0.04, 0, -1], [1, 1, 0, 1e-9]]])


def test_every_form_agrees_with_scipy():
    ours, expected = Rotation.from_quat(wide(QUATERNIONS)), theirs.Rotation.from_quat(QUATERNIONS)
    for form in ("quat", "matrix", "rotvec"):
        data = getattr(expected, f"as_{form}")()
        assert_allclose(getattr(ours, f"as_{form}")(), data, 1e-13, 1e-15)
        assert_allclose(getattr(Rotation, f"from_{form}")(wide(data)).as_matrix(), expected.as_matrix(), 0, 1e-14)
    assert_allclose(ours[:20].as_mrp(), expected[:20].as_mrp(), 1e-13)
    assert_allclose(Rotation.from_mrp(ours.as_mrp()).as_matrix(), expected.as_matrix(), 0, 1e-14)
    assert_allclose(ours.as_quat(True, True), expected.as_quat(True, scalar_first=True), 1e-13)
    assert_allclose(ours.magnitude(), expected.magnitude(), 1e-13)
    assert_allclose(
        (ours * ours[3].inv()).apply([1, 2, 3], True), (expected * expected[3].inv()).apply([1, 2, 3], True), 0, 1e-13
    )
    weights = np.arange(len(ours), dtype=float)
    assert_allclose(ours.mean(wide(weights)).as_matrix(), expected.mean(weights).as_matrix(), 0, 1e-12)


@pytest.mark.parametrize("seq", SEQUENCES + [seq.upper() for seq in SEQUENCES])
def test_euler_angles_agree_with_scipy_also_in_gimbal_lock(seq):
    angles = np.vstack([50 * normal(6, 3), [[20, middle, 30] for middle in (0, 90, -90, 180)]])
    ours, expected = Rotation.from_euler(seq, wide(angles), True), theirs.Rotation.from_euler(seq, angles, True)
    assert_allclose(ours.as_quat(), expected.as_quat(), 0, 1e-14)
    with warnings.catch_warnings(action="ignore"):
        assert_allclose(ours.as_euler(seq, True), expected.as_euler(seq, True), 0, 1e-6)


def test_a_matrix_gives_its_nearest_rotation():
    matrices = normal(40, 3, 3) * [1e3, 1, 0.1]
    proper = np.linalg.det(matrices) > 0
    found, (u, _, vt) = np.asarray(Rotation.from_matrix(wide(matrices)).as_matrix()), np.linalg.svd(matrices[proper])
    assert_allclose(found[proper], u @ vt, 0, 1e-10)
    assert np.isnan(found[~proper]).all()


def test_derivatives_hold_at_the_identity():
    def there_and_back(v):
        return Rotation.from_matrix(Rotation.from_rotvec(v).as_matrix()).as_rotvec()

    def mean(v):
        return Rotation.from_rotvec(jnp.stack([v, 3 * v])).mean().as_rotvec() / 2

    for function, v in ((there_and_back, [0, 0, 0]), (there_and_back, [0.1, 0, 0.02]), (mean, [0, 0, 0])):
        assert_allclose(murni.jacrev(function)(wide(v)), np.eye(3), 0, 1e-12)
    curvature = murni.hessian(lambda v: Rotation.from_rotvec(v).quat[3])(jnp.zeros(3))
    assert_allclose(curvature, -np.eye(3) / 4)


def test_arrays_of_rotations():
    turns = Rotation.concatenate([Rotation.identity(), Rotation.from_euler("z", [90, 180], True), Rotation.identity(2)])
    assert len(turns) == 5 and turns[1].single and [x.single for x in turns] == [True] * 5
    assert_allclose(murni.jit(murni.vmap(lambda r: r.apply([1, 0, 0])))(turns)[:, 0], [1, 0, -1, 1, 1], 0, 1e-6)
    assert_allclose(Rotation.random(murni.random.key(0), 4000).as_matrix().mean(0), 0, atol=0.04)


def test_slerp_agrees_with_scipy():
    times, at = np.array([0, 1, 1.5, 4]), np.linspace(0, 4, 17)
    ours = Slerp(wide(times), Rotation.from_quat(wide(QUATERNIONS[:4])))
    expected = theirs.Slerp(times, theirs.Rotation.from_quat(QUATERNIONS[:4]))(at)
    assert_allclose(murni.jit(lambda f, t: f(t).as_matrix())(ours, wide(at)), expected.as_matrix(), 0, 1e-13)


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("fill", [np.nan, None])
def test_interpolation_agrees_with_scipy(method, fill):
    points, values = (np.array([2, 0.5, 0, -1]), np.array([-1.0, 1]), np.array([0.0])), normal(4, 2, 1, 2)
    at = np.vstack([normal(20, 3) * [1, 1, 0], [[2, -1, 0], [0.25, 0, 0], [np.nan, 0, 0]]])
    ours = RegularGridInterpolator([*map(wide, points)], wide(values), method, False, fill)
    expected = scipy.interpolate.RegularGridInterpolator(points, values, method, False, fill)
    assert_allclose(murni.jit(lambda f, x: f(x))(ours, wide(at)), expected(at), 1e-12)
    for other in (at[0], (at[:4, :1], at[:3, 1], 0.0)):
        found = ours(murni.tree.map(wide, other))
        assert found.shape == expected(other).shape
        assert_allclose(found, expected(other), 1e-12)


def test_the_nearest_code_is_found_far_from_the_origin():
    rows, codes = np.float32(1e4 + normal(50, 3)), np.float32(1e4 + normal(6, 3))
    expected = scipy.cluster.vq.vq(np.float64(rows) - 1e4, np.float64(codes) - 1e4)
    assert_array_equal(vq(rows, codes)[0], expected[0])
    assert_allclose(vq(rows, codes)[1], expected[1], 1e-6)
    assert_array_equal(vq(np.array([1, 9, np.nan]), np.array([0, 10])), [[0, 1, 0], [1, 1, np.nan]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Rotation.from_quat([1, 2, 3]), r"shape \[..., 4\]"),
        (lambda: Rotation.from_euler("xYz", [1, 2, 3]), "all of 'xyz'"),
        (lambda: Rotation.identity().as_euler("xxy"), "twice in a row"),
        (lambda: Rotation.identity(2) * Rotation.identity(3), "cannot pair"),
        (lambda: Rotation.identity()[0], "single rotation"),
        (lambda: Rotation.identity(2).mean(np.array([1, -1])), "not be negative"),
        (lambda: Slerp([1, 1], Rotation.identity(2)), "rise strictly"),
        (lambda: RegularGridInterpolator([[0, 2, 1]], [1, 2, 3]), "2.0 is followed by 1.0"),
        (lambda: RegularGridInterpolator([0, 1], [1, 2]), r"write \(x,\)"),
        (lambda: murni.jit(RegularGridInterpolator([[0, 1]], [1, 2], bounds_error=True))(3.0), "3.0 is outside axis 0"),
        (lambda: vq(np.ones((2, 3)), np.ones((2, 2))), "at least one code"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=f"(?s){message}.*test_geometry.py"):
        call()
