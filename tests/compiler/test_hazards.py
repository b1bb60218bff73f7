"""Programs that tempt the compiler to overwrite what is still needed, to read out of range, or to recurse too deep."""

import functools

import numpy as np
import pytest
from compiler.harness import array, assert_close, eagerly, normal, translated

import murni
import murni.numpy as mnp
import murni.random
from murni import jit, lax
from murni.core.array import Concrete
from murni.core.types import ArrayType
from murni.primitives import indexing, reductions


def repeat(count, step, state):
    return lax.scan(lambda s, _: (step(*s), None), state, length=count)[0]


def smooth(x):
    return (mnp.roll(x, 1, 0) + mnp.roll(x, -1, 1)) / 2


def nested_swaps(x, y):
    return repeat(3, lambda a, b: (repeat(3, lambda c: (smooth(c) + b,), (a,))[0].T, smooth(a)), (x, y))


def swap_in_a_branch(x, y):
    def step(i, s):
        return lax.switch(i % 3, [lambda a, b: (b, a), lambda a, b: (a.T + b, a), nested_swaps], *s)

    return lax.fori_loop(0, 5, step, (x, y))


def old_row_after_update(x, y):
    def step(s, i):
        new = s.at[i].set(s[i + 1] + y[i])
        return new, s[i] - new[i]

    return lax.scan(step, x, mnp.arange(7))


def weights_that_change_in_an_outer_loop(x, y):
    return repeat(3, lambda w, h: (w.T * 0.5, repeat(5, lambda g: (mnp.tanh(g @ w.T / 20),), (h,))[0]), (x, y))


def while_with_swaps(x, y):
    return lax.while_loop(lambda s: s[1][0, 0] < 3, lambda s: (s[1].T, s[1].T + 1, s[0]), (x, mnp.zeros_like(y), y))


ALIASING = {
    "trade places": lambda x, y: (y, x),
    "one result twice": lambda x, y: (x + y, x + y, x),
    "transposes of each other": lambda x, y: (y.T + x, x.T + y),
    "reversed": lambda x, y: (x[::-1] + 1, y[:, ::-1] * x),
    "first row broadcast": lambda x, y: (x - x[0], y / (1 + y[:, :1] ** 2)),
    "row and column statistics": lambda x, y: (x - x.mean(0), y - y.max(1, keepdims=True) + x.sum(1)),
    "own product": lambda x, y: (x @ x, mnp.tanh(y @ y.T / 50) + y),
    "shifted by concatenation": lambda x, y: (mnp.concatenate([x[1:], x[:1]]), mnp.concatenate([y[:5], y[:-5]])),
    "shifted by padding": lambda x, y: (mnp.pad(x, ((1, 0), (0, 0)))[:-1] + x, mnp.pad(y[:, 1:], ((0, 0), (0, 1)))),
    "overlapping update": lambda x, y: (x.at[1:9].set(x[:8]), y.at[:, 3:].add(y[:, :-3])),
    "scatter of own rows": lambda x, y: (x.at[mnp.array([1, 2, 2, 0])].add(x[:4]), x[2] + y),
    "permuted": lambda x, y: (x[mnp.argsort(x[:, 0])], mnp.cumsum(y[::-1], 0)),
    "carries rotate": lambda x, y: repeat(4, lambda a, b, c: (b, c, a), (x, y, x + y)),
    "carries become equal": lambda x, y: repeat(3, lambda a, b: (smooth(a + b),) * 2, (x, y)),
    "fibonacci": lambda x, y: repeat(5, lambda a, b: (b, a + b), (x, y)),
    "leapfrog": lambda x, y: repeat(5, lambda a, b: (b, smooth(b) - a), (x, y)),
    "start is also a constant": lambda x, y: repeat(3, lambda a, b: (smooth(a) + x, y), (x, x)),
    "start is also the sequence": lambda x, y: lax.scan(lambda c, row: (c.at[-1].add(row).T, c[0]), x, x[:5]),
    "nested swaps": nested_swaps,
    "swap in a branch": swap_in_a_branch,
    "old row after update": old_row_after_update,
    "weights that change in an outer loop": weights_that_change_in_an_outer_loop,
    "while with swaps": while_with_swaps,
}


@pytest.mark.parametrize("name", ALIASING)
@pytest.mark.parametrize(("size", "donated"), [(20, ()), (20, (0, 1)), (301, (0, 1))])
def test_nothing_is_overwritten_too_soon(name, size, donated):
    arguments = [normal(size, size, seed=seed) for seed in (0, 1)]
    expected = [np.array(x) for x in eagerly(ALIASING[name], *arguments)]
    assert_close(jit(ALIASING[name], donate_argnums=donated)(*arguments), expected)


def test_one_array_may_be_donated_twice_or_also_be_read():
    for donated in [(0, 1), (0,), (1,)]:
        x = normal(100, 100)
        values = np.array(x)
        assert_close(jit(lambda a, b: (a + 1, b.T * 2), donate_argnums=donated)(x, x), (values + 1, values.T * 2))


def test_complex_and_real_arrays_of_equal_bytes_are_donated_to_each_other():
    pairs = np.arange(8, dtype=np.float32).reshape(4, 2)
    z = jit(lambda p: lax.complex(p[:, 1], p[:, 0]), donate_argnums=0)(array(pairs))
    assert_close(z, (pairs[:, 1] + 1j * pairs[:, 0]).astype(np.complex64))
    assert_close(jit(lambda z: mnp.stack([z.imag, z.real], 1), donate_argnums=0)(z), pairs)
    z = jit(lambda p, q: q * 2, donate_argnums=0)(array(pairs), array(np.ones(4, np.complex64)))
    assert_close(z, np.full(4, 2, np.complex64))


def test_a_loop_that_never_runs_does_none_of_its_invariant_work():
    def refuse(_):
        raise AssertionError("This step never happens.")

    def inner(x):  # An inner loop could as well be endless for this operand.
        return lax.while_loop(lambda v: v < 5, lambda v: v + murni.pure_callback(refuse, v, v), x)

    for work in (inner, lambda x: murni.pure_callback(refuse, x, x)):
        loop = jit(lambda n, x, work=work: lax.fori_loop(0, n, lambda _, total: total + work(x), x))
        assert loop(0, mnp.float32(1)) == 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_extreme_indices_stay_in_range(dtype):
    limits = np.iinfo(dtype)
    places = array(np.array([limits.min, limits.max, 3, limits.max - 1, 126, 1, limits.max // 2 + 1] * 3, dtype))

    def access(x, places):
        rows = mnp.ones((places.size, 5))
        return [
            x.at[places].get(mode="clip"),
            x.at[places].get(mode="fill", fill_value=7),
            x.at[places].add(rows, mode="drop"),
            lax.dynamic_slice_in_dim(x, places[1], 4),
            lax.dynamic_update_slice_in_dim(x, rows[:4], places[1], 0),
            mnp.pad(x.at[places, 0].get(mode="clip"), 40),
        ]

    assert_close(jit(access)(normal(100, 5), places), eagerly(access, normal(100, 5), places))


def test_integers_wrap_where_their_bounds_are_known():
    def wrapping(x):
        i = mnp.arange(100)
        grown = [i * 2**30, i + (2**31 - 50), (i - 50) // 7, (i - 50) % 7, lax.rem(i - 50, 7), -(i + -(2**31))]
        clipped = mnp.clip(x, -(2**30), 2**30)
        return [*grown, *(y < 0 for y in grown), clipped * 2, clipped * 2 > 0, x + 1 > x, (i * 3).astype(np.int8) < 0]

    x = array(np.array([2**31 - 1, -(2**31), 2**30, 0, -1] * 4, np.int32))
    assert_close(jit(wrapping)(x), eagerly(wrapping, x))


def test_offsets_beyond_32_bits():
    side = 66_000
    try:
        data = np.zeros((side, side), np.uint8)  # Only the pages that are touched cost memory.
    except MemoryError:
        pytest.skip("this system will not reserve 4 GiB")
    rows, columns = np.arange(side - 1, 0, -2500, dtype=np.int32), np.arange(27, dtype=np.int32) * 2400
    data[rows, columns], data[-1, -40:] = np.arange(1, 28), np.arange(40)
    x = Concrete(data, ArrayType(data.shape, data.dtype))
    found = jit(lambda x, i, j: (x[i, j], x[::-2500, 2400], x[i[0], -40:], x.reshape(-1)[-40:]))(x, rows, columns)
    assert_close(found, (data[rows, columns], data[::-2500, 2400], data[-1, -40:], data[-1, -40:]))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.float16, np.int64])
def test_long_rows_of_narrow_keys_sort(dtype):
    keys = np.random.default_rng(0).integers(0, 100, (3, 200)).astype(dtype)
    np.testing.assert_array_equal(jit(mnp.argsort)(array(keys)), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("length", [3, 17, 49, 129, 5000])
def test_rows_of_any_length_sort_stably(length):
    keys = np.random.default_rng(0).integers(-9, 40, (19, length)).astype(np.float32)
    order = np.argsort(keys, kind="stable").astype(np.int32)
    found = jit(lambda k: (mnp.sort(k), mnp.argsort(k), lax.top_k(-k, 3)[1], mnp.sort(k, 0)))(keys)
    assert_close(found, (np.sort(keys), order, order[:, :3], np.sort(keys, 0)), 0)


def test_keys_are_updated_and_carried_like_numbers():
    def shuffle(keys):
        keys = repeat(3, lambda k: (k.at[1:].set(k[:-1]),), (keys,))[0]
        return murni.random.key_data(mnp.concatenate([keys[::-1], keys]))

    keys = murni.random.split(murni.random.key(0), 200)
    assert_close(jit(shuffle)(keys), eagerly(shuffle, keys))


def nest(depth, wrap):
    def level(inner, _):
        return lambda x: wrap(inner, functools.reduce(lambda y, _: (y + 1)[::-1], range(20), x))

    return functools.reduce(level, range(depth), lambda x: x * 2)


def nested_maps(x):
    x = functools.reduce(lambda y, _: (y + 1)[..., ::-1], range(23), x)
    return lax.map(nested_maps, x) if x.ndim > 1 else x


LONG = {
    "nested maps": lambda x: nested_maps(mnp.broadcast_to(x, (2,) * 6 + x.shape)),
    "arithmetic": lambda x: functools.reduce(lambda y, n: y * 0.999 + n % 3, range(1500), x),
    "views": lambda x: functools.reduce(lambda y, _: y.reshape(6, 4).T.reshape(-1)[::-1], range(150), x),
    "stencils": lambda x: functools.reduce(lambda y, _: mnp.pad(y[1:] + y[:-1], (0, 1)) / 2, range(60), x),
    "short sums": lambda x: functools.reduce(lambda y, _: mnp.tile(y.reshape(4, 6).mean(0), 4) + x, range(40), x),
    "gathers": lambda x: functools.reduce(lambda y, _: y[mnp.arange(24) * 5 % 24], range(60), x),
    "pieces": lambda x: mnp.stack([x[n % 24] + n for n in range(600)]),
    "nested loops": nest(8, lambda inner, x: lax.fori_loop(0, 2, lambda _, y: inner(y) / 2, x)),
    "nested branches": nest(14, lambda inner, x: lax.cond(x[0] > -99, inner, lambda y: y, x)),
    "counted branches": lambda x: lax.fori_loop(
        0, 2, lambda i, y: functools.reduce(lambda z, _: lax.cond(i < 5, lambda v: v + 1, mnp.sin, z), range(400), y), x
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_long_and_deep_programs(name):
    assert_close(jit(LONG[name])(normal(24)), eagerly(LONG[name], normal(24)))


def test_a_long_loop_stores_no_counters():
    def count(start):
        def step(state, _):
            i, j, total = state
            return (i + 1, j + 3, total + (i ^ j)), None

        return [lax.scan(step, (start, start, total), length=10**9, reverse=True)[0] for total in (0, 1)]

    assert translated(count, array(np.int32(0))).module.arena.size < 10**4


def test_programs_that_differ_in_one_detail_share_no_code():
    x = array(np.arange(1, 41, dtype=np.float32))
    variants = [
        *(lambda x, c=c: 1 / (x * c) for c in (0.0, -0.0, 1.0, 1.0000001)),
        *(lambda x, c=c: x + np.arange(40, dtype=np.float32) * c for c in (1, 2)),
        *(lambda x, r=r: lax.scan(lambda c, v: (c + v, c), 0.0, x, reverse=r)[1] for r in (False, True)),
        *(lambda x, f=f: murni.pure_callback(f, x, x) for f in (np.sqrt, np.square)),
        *(lambda x, k=k: reductions.reduce(x, k, [0]) for k in ("max", "min")),
        *(lambda x, c=c: indexing.scatter(x, x[:9], [mnp.arange(9)], [0], c) for c in ("add", "mul")),
    ]
    for variant in variants:
        np.testing.assert_array_equal(jit(variant)(x), eagerly(variant, x)[0])


def test_a_constant_in_a_subclass_of_ndarray_is_read(tmp_path):
    mapped = np.memmap(tmp_path / "weights", np.float32, "w+", shape=100)
    mapped[:] = np.arange(100)
    for constant in (mapped, mnp.asarray(mapped), murni.device_put(mapped)):
        assert_close(jit(lambda x, c=constant: x + c)(1.0), np.arange(1, 101, dtype=np.float32))


def test_a_buffer_that_only_the_last_tile_reads_is_kept_until_then():
    def f(x, tail):
        rows = mnp.arange(171)[:, None]
        shifted = mnp.where(rows < 170, mnp.pad(x[1:], ((0, 1), (0, 0))), mnp.pad(mnp.sort(tail), ((170, 0), (0, 0))))
        return mnp.cumsum(mnp.tanh(shifted), 0)

    x, tail = normal(171, 512), normal(1, 512)
    assert_close(murni.jit(f)(x, tail), eagerly(f, x, tail), 1e-4)
