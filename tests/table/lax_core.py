"""`lax`, but for its special functions and linear algebra."""

import numpy as np

from table import bools, case, complexes, floats, ints

X, Y = floats(3, 4), floats(3, 4, seed=1)
POSITIVE, UNIT = floats(3, 4, low=1.2, high=3), floats(3, 4, low=-0.9, high=0.9)
I, J = ints(3, 4, low=-50, high=50), ints(3, 4, low=1, high=34, seed=1)  # noqa: E741
TIES = ints(2, 5, 6, high=3).astype(np.float32)
SPECIAL = np.float32([0.0, -0.0, np.nan, 1, -np.inf, np.inf, -1, 0.0, 1])
NO_ARRAYS = ("jit", "grad")


def lax(name, *args, **kwargs):
    return case(f"lax.{name}", *args, **kwargs)


def with_lax(name, call, *args, **kwargs):
    """A case whose `call(function, lax, *args)` needs more of lax."""
    return lax(name, *args, via=lambda f, library, *args: call(f, library.lax, *args), **kwargs)


def static(name, *args):
    return lax(name, *args, skip=NO_ARRAYS)


def named(name, x, *args, **kwargs):
    """A collective, across the first axis of `x`."""

    def via(f, library, x):
        return library.vmap(lambda x: f(x, "i", *args, **kwargs), axis_name="i")(x)

    return lax(name, x, via=via)


def gather(x, starts, numbers, sizes, **kwargs):
    def call(f, lax, x, starts):
        return f(x, starts, lax.GatherDimensionNumbers(*numbers), sizes, **kwargs)

    return with_lax("gather", call, x, np.int32(starts))


def scatter(name, x, starts, updates, numbers, **kwargs):
    def call(f, lax, *args):
        return f(*args, lax.ScatterDimensionNumbers(*numbers), **kwargs)

    return with_lax(name, call, x, np.int32(starts), updates)


def pool(x, init, operation, *args, skip=(), **kwargs):
    def call(f, lax, x):
        return f(x, init, getattr(lax, operation), *args, **kwargs)

    return with_lax("reduce_window", call, x, skip=skip)


def ragged(x, y, sizes, *numbers, skip=()):
    def call(f, lax, x, y):
        return f(x, y, np.int32(sizes), lax.RaggedDotDimensionNumbers(*numbers))

    return with_lax("ragged_dot_general", call, x, y, skip=skip)


def greater_pair(lax, left, right):
    return lax.max(left[0], right[0]), lax.select(lax.ge(left[0], right[0]), left[1], right[1])


def second_for_all(f, library, x):
    """JAX cannot run `pbroadcast` under `vmap`, so its side states the meaning."""
    if library.__name__ == "jax":
        return library.numpy.broadcast_to(x[1], x.shape)
    return library.vmap(lambda x: f(x, "i", 1), axis_name="i")(x)


def elementwise(names, *args, **kwargs):
    return [lax(name, *args, **kwargs) for name in names.split()]


ROWS = ((1,), (0,), (0,))
IMAGE, KERNEL, NHWC = floats(2, 5, 6, 4), floats(3, 2, 4, 6), ("NHWC", "HWIO", "NHWC")
CASES = [
    case("lax.rng_bit_generator", np.uint32([1, 2, 2**32 - 1, 2**32 - 1]), (3, 3), skip="vmap"),
    case("lax.rng_bit_generator", np.uint32([1, 2, 3, 4]), (5,), np.uint16, 1, skip="vmap"),
    *elementwise("neg sign abs floor ceil is_finite square reciprocal atan sinh cosh asinh erf erfc cbrt", X),
    *elementwise("exp exp2 expm1 logistic sin cos tanh stop_gradient optimization_barrier stage conj", X),
    *elementwise("sqrt rsqrt log log1p acosh", POSITIVE),
    *elementwise("asin acos atanh tan", UNIT),
    *elementwise("real imag conj", complexes(3)),
    *elementwise("bitwise_not population_count clz", I),
    *elementwise("add sub mul div rem max min atan2 complex eq ne lt le gt ge", X, Y),
    *elementwise("bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic", I, J),
    lax("max", complexes(4), complexes(4, seed=1), skip="grad"),
    lax("mul", I.astype(np.int8), J.astype(np.int8), out_dtype=np.int32),
    lax("mulhi", I * 40_000_000, J * 60_000_000),
    lax("pow", POSITIVE, X),
    lax("pow", X, J % 4),
    lax("integer_pow", POSITIVE, -3),
    lax("round", np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 8388609])),
    with_lax("round", lambda f, lax, x: f(x, lax.RoundingMethod.TO_NEAREST_EVEN), np.float32([-2.5, 0.5, 1.5])),
    lax("clamp", np.float32([0, 0, 0, 0, 2]), np.float32([-1, 0, 0.5, 3, 0]), np.ones(5, np.float32)),
    lax("nextafter", X, Y, skip="grad"),
    lax("reduce_precision", X * 100, 4, 3),
    lax("select", bools(3, 4), X, Y),
    lax("select_n", ints(3, 4, high=3), X, Y, UNIT),
    lax("select_n", bools(3, 4), X, Y),
    lax("convert_element_type", np.float32([-1e10, -1.7, np.nan, 1e10]), np.int16),
    lax("bitcast_convert_type", X, np.int32),
    lax("bitcast_convert_type", X, np.uint8),
    lax("bitcast_convert_type", I.astype(np.int8), np.int32),
    lax("dtype", X, via=lambda f, _, x: f(x).name, skip=NO_ARRAYS),
    # Shapes and slices.
    lax("full", (2, 3), floats()),
    lax("full_like", I, 2.7, shape=(2,)),
    lax("empty", (2, 3), np.int8, via=lambda f, library, *args: library.lax.full_like(f(*args), 1)),
    lax("iota", np.float32, 4),
    lax("broadcasted_iota", np.int8, (2, 3), 0),
    lax("shape_as_value", (2, 3)),
    static("broadcast_shapes", (3, 1), (2, 1, 4)),
    lax("broadcast", X, (2,)),
    lax("broadcast_in_dim", floats(3, 1), (3, 2, 4), (0, 2)),
    lax("broadcast_like", floats(), X),
    lax("broadcast_to_rank", X, 4),
    lax("reshape", X, (2, 6), (1, 0)),
    lax("transpose", TIES, (2, 0, 1)),
    lax("rev", X, (1,)),
    lax("squeeze", floats(1, 3, 1), (0, -1)),
    lax("expand_dims", X, (-1, 1)),
    lax("collapse", TIES, 1),
    lax("tile", X, (2, 3)),
    lax("concatenate", [X, Y], 1),
    lax("stack", [X, Y], -1),
    lax("split", X, (1, 0, 3), 1),
    lax("unstack", X, 1),
    lax("pad", X, floats(), [(-1, 2, 1), (1, -2, 0)]),
    lax("slice", X, (1, 0), (3, 4), (1, 2)),
    lax("slice_in_dim", X, -3, None, 2, 1),
    lax("index_in_dim", X, -1, 1, False),
    lax("dynamic_slice", X, np.int32([-2, 9]), (1, 2)),
    lax("dynamic_slice", X, np.int32([-1, 9]), (1, 2), allow_negative_indices=False),
    lax("dynamic_slice_in_dim", X, np.array(-3, np.int8), 2, 1),
    lax("dynamic_index_in_dim", X, np.array(1, np.int32), 1, False),
    lax("dynamic_update_slice", X, floats(2, 2), np.int32([-1, 1])),
    lax("dynamic_update_slice_in_dim", X, floats(3, 2), -3, 1),
    lax("dynamic_update_index_in_dim", X, floats(3), np.array(-1, np.int32), 1),
    # Sorting.
    lax("sort", SPECIAL),
    lax("sort", (TIES, TIES[::-1].astype(np.int8), -TIES[:, ::-1], floats(2, 5, 6)), 1, num_keys=3),
    lax("sort", np.complex64([1j, 1, -1j, 1 - 1j, np.nan, 0])),
    lax("sort_key_val", bools(3, 4), X, 0),
    lax("top_k", SPECIAL, 7),
    lax("top_k", TIES.astype(np.int16), 3, axis=1),
    lax("approx_max_k", X, 2, 0),
    lax("approx_min_k", X, 2),
    # Gather and scatter.
    gather(X, [[2], [0], [7]], ROWS, (1, 4), mode="clip"),
    gather(floats(4, 5, 3), [[[3, 1], [0, 2]], [[-1, 0], [1, 3]]], ((0, 2, 4), (), (1, 0)), (2, 2, 2), mode="fill"),
    gather(floats(3, 5, 2), [[[4], [0], [1]]], ((0,), (1,), (1,), (0,), (1,)), (1, 1, 2)),
    gather(I, [[0], [1]], ((1, 2), (), (0,)), (3, 4), mode="fill"),
    scatter("scatter", X, [[2], [-1], [0]], floats(3, 2), ROWS),
    scatter("scatter_add", floats(4, 5), [[3, 1], [0, 2], [4, 0], [0, 1]], floats(2, 4, 2), ((0, 2), (), (1, 0))),
    scatter("scatter_add", floats(3, 5), [[4], [0], [9]], floats(3, 2), ((1,), (), (1,), (0,), (0,)), mode="clip"),
    scatter("scatter_sub", X, [[2], [2]], floats(2, 4), ROWS),
    scatter("scatter_mul", X, [[2], [0]], floats(2, 4), ROWS, unique_indices=True),
    scatter("scatter_min", X, [[2], [2]], floats(2, 4), ROWS),
    scatter("scatter_max", X, [[2], [2]], floats(2, 4), ROWS),
    with_lax(
        "scatter_apply",
        lambda f, lax, x, i: f(x, i, lax.sin, lax.ScatterDimensionNumbers(*ROWS), update_shape=(3, 4)),
        X,
        np.int32([[2], [0], [2]]),
        skip="grad",
    ),
    lax("index_take", TIES, (np.int32([1, 7]), np.int32([-1, 2])), (0, 2)),
    # Products and convolutions.
    lax("dot", X, floats(4)),
    lax("dot_general", floats(3, 2, 4, 5), floats(5, 2, 2, 3), (((3, 0), (0, 3)), ((1,), (2,)))),
    lax("dot_general", I.astype(np.int8), I.astype(np.int8), (((1,), (1,)), ((), ())), None, np.int32),
    lax("batch_matmul", floats(2, 3, 4), floats(2, 4, 5)),
    lax("ragged_dot", floats(6, 3), floats(3, 3, 2), np.int32([2, 0, 3]), skip="vmap"),
    ragged(floats(2, 5, 3), floats(2, 2, 3, 4), [[1, 4], [3, 1]], (((2,), (2,)), ((0,), (1,))), [1], [0]),
    ragged(floats(3, 5), floats(5, 4), [2, 3], (((1,), (0,)), ((), ())), [1], [], skip="grad"),
    lax(
        "scaled_dot",
        *(ints(*shape).astype(np.float32) for shape in ((1, 2, 4), (1, 4, 3))),
        lhs_scale=np.float32([[[1, 2], [4, 0.5]]]),
        rhs_scale=np.ones((1, 2, 3), np.float32),
        preferred_element_type=np.float32,
        skip="grad",
    ),
    lax("conv", floats(2, 3, 7), floats(4, 3, 2), (2,), "SAME"),
    lax("conv_with_general_padding", floats(2, 3, 7), floats(4, 3, 3), (2,), [(-1, 3)], (2,), (2,)),
    lax("conv_general_dilated", IMAGE, KERNEL, (2, 1), "SAME_LOWER", None, (1, 2), NHWC),
    lax("conv_general_dilated", IMAGE, floats(2, 2, 6, 3), (1, 2), "VALID", None, None, ("NHWC", "WIOH", "CWNH"), 2),
    lax("conv_general_dilated", floats(4, 3, 5), floats(6, 3, 2), (1,), [(1, 0)], batch_group_count=2),
    lax("conv_transpose", IMAGE, KERNEL, (2, 3), "SAME"),
    lax("conv_transpose", floats(2, 5, 4), floats(3, 2, 4), (2,), "VALID", (2,), transpose_kernel=True),
    lax("conv_transpose", floats(2, 5, 4), floats(3, 4, 2), (2,), [(1, 0)], use_consistent_padding=True),
    lax("conv_general_dilated_patches", IMAGE, (2, 3), (2, 1), "SAME", None, (2, 1), NHWC),
    lax("conv_general_dilated_local", IMAGE, floats(4, 2, 24, 3), (1, 2), "VALID", (2, 3), None, None, NHWC),
    static("conv_dimension_numbers", IMAGE.shape, KERNEL.shape, ("NHWC", "WIOH", "CWNH")),
    static("conv_general_permutations", ("NHWC", "WIOH", "CWNH")),
    static("conv_shape_tuple", (4, 3, 9), (5, 3, 2), (2,), "SAME", 2),
    static("conv_general_shape_tuple", IMAGE.shape, KERNEL.shape, (2, 2), "VALID", NHWC),
    static("conv_transpose_shape_tuple", IMAGE.shape, KERNEL.shape, (2, 3), "SAME", NHWC),
    # Reductions and windows.
    *elementwise("reduce_sum reduce_prod reduce_max reduce_min", TIES, (0, 2)),
    *elementwise("reduce_and reduce_or reduce_xor", I, (1,)),
    *elementwise("argmax argmin", TIES, 1, np.int16),
    *elementwise("cumsum cumprod cummax cummin cumlogsumexp", floats(2, 7), 1, True),
    with_lax("reduce", lambda f, lax, x: f(x, np.float32(0), lax.add, (1,)), X),
    with_lax("reduce", lambda f, lax, x: f(x, np.float32(0.5), lax.max, (0,)), X),
    with_lax(
        "reduce",
        lambda f, lax, x, y: f(
            (x, y), (np.float32(-np.inf), np.float32(0)), lambda a, b: greater_pair(lax, a, b), (0, 2)
        ),
        floats(3, 2, 3),
        floats(3, 2, 3, seed=1),
    ),
    with_lax(
        "associative_scan", lambda f, lax, x: f(lax.batch_matmul, x, reverse=True), floats(7, 2, 2, low=-1, high=1)
    ),
    pool(TIES, -np.inf, "max", (1, 2, 3), (1, 2, 1), "SAME"),
    pool(TIES, np.inf, "min", (2, 1, 2), (1, 2, 2), [(0, 1), (1, 0), (1, 1)]),
    pool(TIES, 0.0, "add", (1, 2, 3), (1, 1, 2), [(0, 0), (-1, 2), (1, 1)], (1, 2, 1), (1, 1, 2)),
    pool(TIES, -np.inf, "max", (1, 2, 2), (1, 1, 1), "SAME", (1, 2, 1), (1, 1, 2), skip="grad"),
    pool(I, np.int32(1), "mul", (2, 2), (1, 1), "SAME"),
    with_lax(
        "reduce_window",
        lambda f, lax, x, i: f(
            (x, i), (np.float32(-np.inf), np.int32(0)), lambda a, b: greater_pair(lax, a, b), (2, 3)
        ),
        X,
        I,
        skip="grad",
    ),
    static("padtype_to_pads", (5, 6), (2, 3), (2, 2), "SAME"),
    static("reduce_window_shape_tuple", (5, 6), (2, 3), (2, 1), [(1, 0), (0, 2)], (2, 1), (1, 2)),
    # Control flow.
    with_lax("cond", lambda f, lax, p, x: f(p, lax.sin, lax.neg, x), np.array(True), X),
    with_lax("switch", lambda f, lax, i, x: f(i, [lax.sin, lax.neg, lax.exp], x), np.array(7, np.int32), X),
    with_lax(
        "scan", lambda f, lax, c, x: f(lambda c, x: (lax.mul(c, x), lax.sin(c)), c, x, reverse=True), floats(4), X
    ),
    with_lax("fori_loop", lambda f, lax, x: f(1, 4, lambda i, x: lax.sin(x), x), X),
    with_lax("while_loop", lambda f, lax, x: f(lambda x: lax.lt(x, 9.0), lax.exp, x), floats(), skip="grad"),
    with_lax("map", lambda f, lax, x: f(lax.cumsum, x), X),
    with_lax("map", lambda f, lax, x: f(lax.cumsum, x, batch_size=2), floats(5, 3)),
    with_lax("platform_dependent", lambda f, lax, x: f(x, cpu=lax.sin, default=lax.cos), X),
    with_lax("composite", lambda f, lax, x: f(lax.sin, "my.sin")(x), X, skip="grad"),
    with_lax("dce_sink", lambda f, lax, x: (f(lax.sin(x)), x), X, skip="grad"),
    with_lax("create_token", lambda f, lax, x: (f(), x)[1], X),
    with_lax("after_all", lambda f, lax, x: (f(lax.create_token()), x)[1], X),
    # Collectives.
    named("psum", X),
    named("pmean", X),
    named("pmax", I),
    named("pmin", I),
    named("all_gather", TIES, axis=1),
    named("all_gather", TIES, axis=1, tiled=True),
    named("all_to_all", floats(2, 3, 2, 4), 1, 2),
    named("all_to_all", TIES, 1, 0, tiled=True),
    named("pswapaxes", floats(2, 3, 2), 1),
    named("psum_scatter", floats(2, 3, 2), scatter_dimension=1),
    named("psum_scatter", TIES, scatter_dimension=1, tiled=True),
    named("ppermute", X, [(0, 1), (1, 2), (2, 0)]),
    named("pshuffle", X, [2, 0, 1]),
    lax("pbroadcast", I, via=second_for_all),
    lax("pcast", X, via=lambda f, _, x: f(x, (), to="varying")),
    lax("axis_index", I, via=lambda f, library, x: library.vmap(lambda _: f("i"), axis_name="i")(x)),
    lax("axis_size", I, via=lambda f, library, x: library.vmap(lambda _: f("i"), axis_name="i")(x)),
]
