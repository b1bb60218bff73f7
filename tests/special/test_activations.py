"""Corners of `nn`'s functions: curvature, infinite logits, half types and bad arguments."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import murni
import murni.numpy as mnp
from murni import nn
from murni.nn import initializers
from murni.transforms.jit.fast_eager import LARGE

SMOOTH = [nn.softplus, nn.log_sigmoid, nn.silu, nn.gelu, lambda x: nn.gelu(x, False), nn.mish, nn.squareplus]


@pytest.mark.parametrize("function", [*SMOOTH, nn.softmax, nn.log_softmax, nn.logsumexp, nn.standardize])
def test_second_derivatives_match_finite_differences(function):
    x, step = mnp.asarray([-1.5, 0, 0, 2, 2], np.float64), 1e-6
    slope = murni.grad(lambda x: mnp.sum(mnp.sin(function(x)) * mnp.arange(5)))
    expected = [(slope(x + move) - slope(x - move)) / (2 * step) for move in mnp.eye(5, dtype=np.float64) * step]
    np.testing.assert_allclose(murni.jacrev(slope)(x), expected, 1e-6, 1e-8)


def test_softplus_is_curved_at_zero():
    assert murni.grad(murni.grad(nn.softplus))(0.0) == 0.25
    assert murni.jit(murni.hessian(nn.softplus))(0.0) == 0.25


@pytest.mark.parametrize("function", SMOOTH)
def test_slopes_far_out_are_finite(function):
    for x in (np.float32([-1e9, 1e9]), np.float16([-6e4, 6e4])):
        np.testing.assert_allclose(sorted(np.abs(murni.vmap(murni.grad(function))(x))), [0, 1], atol=1e-6)


def test_infinite_logits_get_no_weight_and_no_gradient():
    x = np.float32([0, -np.inf, 0])
    np.testing.assert_array_equal(nn.softmax(x), [0.5, 0, 0.5])
    np.testing.assert_array_equal(murni.grad(lambda x: nn.softmax(x)[0])(x), [0.25, 0, -0.25])
    np.testing.assert_array_equal(murni.grad(lambda x: nn.log_softmax(x)[0])(x), [0.5, 0, -0.5])
    np.testing.assert_array_equal(murni.grad(nn.logsumexp)(x), [0.5, 0, 0.5])
    np.testing.assert_array_equal(nn.logsumexp(np.float32([[-np.inf] * 2, [np.inf, 0]]), 1), [-np.inf, np.inf])
    assert nn.logsumexp(mnp.zeros(0)) == -np.inf


def test_a_row_that_is_all_masked_gives_zeros():
    def masked(x):
        return nn.softmax(x, where=np.array([[True, True], [False, False]]))

    np.testing.assert_array_equal(masked(mnp.ones((2, 2))), [[0.5, 0.5], [0, 0]])
    np.testing.assert_array_equal(
        murni.grad(lambda x: masked(x)[:, 0].sum())(mnp.ones((2, 2))), [[0.25, -0.25], [0, 0]]
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_keep_their_dtype_and_sum_in_float32(dtype):
    x = mnp.zeros(70_000, dtype)
    assert {function(x[:2]).dtype for function in [*SMOOTH, nn.softmax, nn.standardize]} == {np.dtype(dtype)}
    np.testing.assert_allclose(float(nn.logsumexp(x)), np.log(70_000), 1e-2)


def test_a_large_softmax_compiles_to_the_same_values():
    x = np.random.default_rng(0).normal(size=(LARGE // 64, 64)).astype(np.float32)
    np.testing.assert_allclose(nn.softmax(x), scipy.special.softmax(x, -1), 1e-5)


def test_one_hot_with_a_narrow_index_or_a_named_axis():
    assert np.flatnonzero(nn.one_hot(np.uint8(3), 300)).tolist() == [3]
    found = murni.vmap(lambda _: nn.one_hot(1, 3, axis="classes"), axis_name="classes")(mnp.zeros(3))
    np.testing.assert_array_equal(found, [0, 1, 0])


def test_scaled_matmul_scales_each_block():
    x, y, p, q = (np.random.default_rng(size).normal(size=(2, 3, size)).astype(np.float32) for size in (8, 8, 2, 4))
    expected = (x * p.repeat(4, -1)) @ (y * q.repeat(2, -1)).mT
    np.testing.assert_allclose(nn.scaled_matmul(x, y, p, q), expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: nn.glu(mnp.ones(3)), "odd size"),
        (lambda: nn.softmax(mnp.ones(3), 1), "axis 1"),
        (lambda: nn.dot_product_attention(mnp.ones((2, 3, 4)), *[mnp.ones((2, 2, 4))] * 2), "K dividing N"),
        (lambda: nn.dot_product_attention(*[mnp.ones((2, 2, 4))] * 3, mask=mnp.ones((2, 2))), "must be boolean"),
        (lambda: initializers.he_normal()(murni.random.key(0), (3,)), "no input and output axes"),
        (lambda: initializers.variance_scaling(1, "fan", "normal"), "mode is one of"),
    ],
)
def test_bad_arguments_are_explained(call, text):
    with pytest.raises(ValueError, match=text):
        call()
