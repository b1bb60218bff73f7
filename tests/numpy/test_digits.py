"""No digits vanish and no integer wraps by Murni's own choice of type."""

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import torch

import murni
import murni.extend
import murni.scipy.linalg
import murni.scipy.signal
from murni import data, lax, nn, ops, optim, random, store
from murni import numpy as jnp
from murni.core import settings

TIMES = 1.7e9 + np.arange(3) * 10.0
START = jnp.array(1.7e9, jnp.float64)
ONE = jnp.ones((), jnp.float64)
MODES = pytest.mark.parametrize("mode", [lambda f: f, murni.jit], ids=["eager", "jit"])

WAYS = {
    "jit": lambda t: murni.jit(lambda start, t: t - start)(START, t),
    "captured": lambda t: murni.jit(lambda t: t - START)(t),
    "astype": lambda t: murni.jit(lambda t: t.astype("float64") - 1.7e9)(t),
    "computed first": lambda t: murni.jit(lambda t: (t[::-1] * 0.1 + 0.3)[::-1] * ONE * 10 - 3 - START)(t),
    "compared": lambda t: murni.jit(lambda t: jnp.where(t > t[0], t, t[jnp.argmin(t)]) - START)(t),
    "vmap": lambda t: murni.vmap(lambda t: t * 2 - 2 * START)(t) / 2,
    "grad": lambda t: murni.grad(lambda t: ((t - START) ** 2).sum() / 2)(t),
    "grad of jit": lambda t: murni.grad(murni.jit(lambda t: ((t - START) ** 2).sum() / 2))(t),
    "jvp": lambda t: murni.jvp(lambda t: t - START, (t,), (t,))[0],
    "scan": lambda t: lax.scan(lambda c, x: (c, x - c), START, t)[1],
    "jit of scan": lambda t: murni.jit(lambda t: lax.scan(lambda c, x: (c, x - c), START, t)[1])(t),
    "cond": lambda t: lax.cond(True, lambda t: t - START, lambda t: t + START, t),
    "carry": lambda t: lax.fori_loop(0, 1, lambda i, t: t - START, t),
    "while": lambda t: murni.jit(
        lambda t: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, t - START), (0, jnp.zeros(3, "float64")))[1]
    )(t),
    "checkpoint": lambda t: murni.checkpoint(lambda t: t - START)(t),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("source", [np.array, torch.tensor])
def test_a_float64_argument_meets_float64_whole(way, source):
    np.testing.assert_allclose(way(source(TIMES)), [0, 10, 20], atol=1e-5)


STEPS = {
    "sort": lambda np, t: np.sort(t[::-1]),
    "a payload": lambda np, t: t + np.array([5, 6, 7], "float64")[np.argsort(t[::-1])],
    "sort descending": lambda np, t: -np.sort(-t),
    "argsort": lambda np, t: t[::-1][np.argsort(t[::-1])],
    "lexsort": lambda np, t: t[::-1][np.lexsort((-t[::-1], t[::-1]))],
    "partition": lambda np, t: np.partition(t[::-1], 1),
    "median": lambda np, t: np.median(t),
    "selected median": lambda np, t: np.median(np.tile(t, 3001)),
    "top_k": lambda np, t: lax.top_k(t, 2)[0] if np is jnp else t[:0:-1],
    "where": lambda np, t: np.where(t > t[0], t, 0.0),
    "pad": lambda np, t: np.pad(t, 1),
    "tril": lambda np, t: np.tril(np.stack([t, t])),
    "relu": lambda np, t: nn.relu(t) if np is jnp else t,
    "segments": lambda np, t: ops.segment_sum(t, np.arange(3), 3) if np is jnp else t,
    "complex": lambda np, t: (t * 1j).imag,
    "cholesky": lambda np, t: np.diag(np.linalg.cholesky(np.diag(t))) ** 2,
    "eigh": lambda np, t: np.linalg.eigh(np.diag(t))[0],
    "svd": lambda np, t: np.linalg.svd(np.diag(t))[1],
    "qr": lambda np, t: abs(np.diag(np.linalg.qr(np.diag(t))[1])),
}
TRANSFORMATIONS = {
    "jit": murni.jit,
    "jit of vmap": lambda f: murni.jit(lambda t: murni.vmap(f)(t[None])[0]),
    "jit of jvp": lambda f: murni.jit(lambda t: murni.jvp(f, (t,), (t,))[0]),
    "vmap": lambda f: lambda t: murni.vmap(f)(t[None])[0],
    "jvp": lambda f: lambda t: murni.jvp(f, (t,), (t,))[0],
}


@pytest.mark.parametrize(
    ("step", "way"),
    [
        (step, way)
        for step in STEPS
        for way in TRANSFORMATIONS
        if way.startswith("jit") or step in ("pad", "tril", "relu", "segments", "complex")
    ],
)
def test_digits_pass_through_sorts_factorisations_and_constants(step, way):
    found = TRANSFORMATIONS[way](lambda t: STEPS[step](jnp, t) - START)(TIMES)
    np.testing.assert_allclose(found, STEPS[step](np, TIMES) - 1.7e9, 0, 1e-4)


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_factors_in_both_widths_belong_together(transform):
    def rebuilt(a):
        u, s, vt = jnp.linalg.svd(a)
        return (u * s * ONE) @ vt.astype("float32")

    function = transform(rebuilt)
    for a in np.random.default_rng(0).normal(size=(6, 40, 40)):
        np.testing.assert_allclose(function(a), a, atol=1e-4)


SELECTIONS = {
    "mask": lambda np, t: t[t > t[0]],
    "nonzero": lambda np, t: t[np.nonzero(t > t[0])],
    "unique": lambda np, t: np.unique(t),
    "inverse": lambda np, t: np.take(*np.unique(t, return_inverse=True)),
    "both halves": lambda np, t: (t[t > t[0]].sum() + np.where(t > t[0], 0, t).sum()) / 7,
    "trimmed": lambda np, t: np.trim_zeros(np.sort(t) - t[0]) + t[0],
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("way", ["jit", "jvp", "jit of jvp"])
def test_a_selection_and_its_length_go_by_one_comparison(select, way):
    """Each group is one number in float32, and far from the others."""
    times = 1.7e9 + np.array([0, 5120, 10, 2560, 20, 5130, 10])
    found = TRANSFORMATIONS[way](lambda t: select(jnp, t) - START)(times)
    np.testing.assert_allclose(found, select(np, np.float32(times).astype(float)) - 1.7e9, 0, 128)


def test_float32_constants_alone_stay_float32_and_the_users_code_runs_once():
    thirds = murni.jit(lambda n: (jnp.arange(40, dtype="float32") / n) * ONE)(3)
    np.testing.assert_array_equal(thirds, np.arange(40, dtype="float32") / 3)
    seen = []
    same = murni.extend.Primitive("same", lambda x: seen.append(x.dtype) or x, lambda x: x)
    assert murni.jit(lambda t: same(t) - START)(TIMES).tolist() == [0, 0, 0] and seen == [np.float32]


PAIRS = {
    "solve": lambda np, _, a, b: np.linalg.solve(a, b),
    "lstsq": lambda np, _, a, b: np.linalg.lstsq(a, b)[0],
    "outer": lambda np, _, a, b: np.linalg.outer(a[0], b[0]),
    "cross": lambda np, _, a, b: np.linalg.cross(a, b),
    "multi_dot": lambda np, _, a, b: np.linalg.multi_dot([a, b, a]),
    "block_diag": lambda _, sp, a, b: sp.linalg.block_diag(a, b),
    "toeplitz": lambda _, sp, a, b: sp.linalg.toeplitz(a[0], b[0]),
    "convolve2d": lambda _, sp, a, b: sp.signal.convolve2d(a, b),
}


@pytest.mark.parametrize("function", PAIRS.values(), ids=PAIRS)
def test_a_numpy_operand_meets_a_float64_one_whole(function):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 3, 3))
    for pair in ((a, jnp.asarray(b, "float64")), (jnp.asarray(a, "float64"), b)):
        np.testing.assert_allclose(function(jnp, murni.scipy, *pair), function(np, scipy, a, b), 1e-11)


def test_long_stretches_are_summed_accurately():
    np.testing.assert_allclose(jnp.add.reduceat(jnp.full(2**20, 0.1, "float32"), jnp.array([0])), 2**20 / 10, 1e-6)


def test_the_fast_path_tells_rounded_arguments_from_float32():
    difference = murni.jit(lambda t: t - START)
    for _ in range(3):
        assert difference(TIMES).tolist() == [0, 10, 20]
        assert difference(jnp.asarray(TIMES)).tolist() == difference(np.float32(TIMES)).tolist() == [0, 0, 0]


def test_a_function_of_no_arguments_may_widen():
    def shifted():
        return random.uniform(random.key(0), (40,)) * 0.1 + START

    np.testing.assert_array_equal(murni.jit(shifted)().astype("float32"), np.full(40, 1.7e9, "float32"))


def test_a_function_without_results_may_widen():
    check = murni.jit(lambda t: murni.check((t - START)[1] == 10, "the digits were lost"))
    assert check(TIMES) is None
    with pytest.raises(murni.CheckError):
        check(np.float32(TIMES))


def test_float32_that_the_user_chose_stays_rounded():
    rounded = murni.jit(lambda t: t.astype("float32") - START)(TIMES)
    assert rounded.tolist() == (murni.vmap(lambda t: t)(TIMES) - START).tolist() == [0, 0, 0]
    assert murni.jit(lambda t: t * 2)(TIMES).dtype == np.float32


WEAK = {
    "root": (lambda x: jnp.sqrt(x), 0.1**0.5),
    "chain": (lambda x: jnp.exp(-jnp.asarray(x) / 3) * jnp.pi, np.exp(-0.1 / 3) * np.pi),
    "integer": (lambda x: 1 / jnp.sqrt(3) + x, 3**-0.5 + 0.1),
    "where": (lambda x: jnp.where(jnp.ones(2, bool), x, 0.2)[0], 0.1),
    "full": (lambda x: jnp.full(10_000, x)[0], 0.1),
    "steps": (lambda x: (jnp.arange(8) * x)[7], 7 * 0.1),
    "composite": (lambda x: jnp.hypot(x, 0.3), np.hypot(0.1, 0.3)),
    "loop": (lambda x: lax.fori_loop(0, 3, lambda i, c: (c[0] + x, c[1] + c[0]), (0.0, 0 * ONE))[1], 0.1 + 0.2),
}


@MODES
@pytest.mark.parametrize(("function", "right"), WEAK.values(), ids=WEAK)
def test_a_weak_scalar_meets_float64_whole(function, right, mode):
    product = mode(lambda x: ONE * function(x))
    results = [float(product(0.1)) for _ in range(70 if function is WEAK["composite"][0] else 3)]
    np.testing.assert_allclose(results, right, rtol=1e-14)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_cotangents_are_summed_in_float32(dtype):
    steps, w = 3000, jnp.ones((), dtype)

    def as_constant(w):
        return lax.scan(lambda c, _: (c, w * 1), 0, length=steps)[1].astype("float32").sum()

    def as_carry(w):
        return lax.fori_loop(0, steps, lambda i, c: (c[0], c[1] + c[0].astype("float32")), (w, jnp.float32(0)))[1]

    def in_while(w):
        return lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] + w), (0, jnp.float32(0)))[1]

    def gated(w):
        return lax.scan(lambda c, _: (c * jnp.ones_like(c), c.astype("float32")), w, length=steps)[1].sum()

    def unrolled(w):
        return sum(w.astype("float32") for _ in range(steps))

    for function in (as_constant, as_carry, in_while, gated, unrolled):
        assert float(murni.grad(function)(w)) == pytest.approx(steps, rel=0.005)


def test_a_bfloat16_recurrent_gradient():
    cell, xs = nn.GRUCell(4, 8, key=random.key(0)), random.normal(random.key(1), (1024, 4))

    def loss(cell, xs):
        states = lax.scan(lambda h, x: (cell(x, h),) * 2, jnp.zeros(8, xs.dtype), xs)[1]
        return ((states.astype("float32") - 1) ** 2).mean()

    right, got = murni.grad(loss)(cell, xs).bias, optim.mixed_value_and_grad(loss)(cell, xs)[1].bias
    assert jnp.linalg.norm(got - right) < 0.03 * jnp.linalg.norm(right)


COUNT = 1 << 20
LONG = {
    "segments": lambda x, ids: ops.segment_sum(x, ids, 2)[0],
    "rows": lambda x, ids: ops.segment_sum(x.reshape(-1, 4), ids[::4], 3).sum(),
    "bincount": lambda x, ids: jnp.bincount(ids, x, length=1000)[0],
    "sparse": lambda x, ids: jnp.zeros(COUNT * 4).at[ids[::8] + 5].add(x[::8])[5] * 8,
    "lookup": lambda x, ids: murni.grad(lambda table: table[ids] @ x)(jnp.ones(10))[0],
    "dot": lambda x, ids: x @ jnp.ones(COUNT),
    "matrix": lambda x, ids: (jnp.ones((2, COUNT - 1)) @ jnp.stack([x, x], 1)[1:])[0, 0],
    "vector": lambda x, ids: (x @ jnp.ones((COUNT, 3)))[0],
    "running": lambda x, ids: jnp.cumsum(x)[-1],
}


@MODES
@pytest.mark.parametrize("total", LONG.values(), ids=LONG)
def test_long_sums_of_every_kind_are_accurate(total, mode):
    found = mode(total)(jnp.asarray(np.full(COUNT, 0.1)), jnp.asarray(np.zeros(COUNT, int)))
    assert float(found) == pytest.approx(COUNT / 10, rel=3e-5)


def test_a_long_sparse_scatter_reaches_the_right_places():
    rng = np.random.default_rng(0)
    table, rows = rng.normal(size=(600, 500, 2)).astype("f4"), rng.normal(size=(5000, 2)).astype("f4")
    i, j = rng.integers(590, 605, 5000), rng.integers(0, 500, 5000)
    found = murni.jit(lambda x, i, j, rows: x.at[i, j].add(rows, mode="drop"))(table, i, j, rows)
    np.add.at(table, (i[i < 600], j[i < 600]), rows[i < 600])
    np.testing.assert_allclose(found, table, atol=1e-5)


OUTER = {
    "squares": lambda u, v, w: ((u[0, :, None] * v[0]) ** 2).sum(),
    "norms": lambda u, v, w: ((u[:, :, None] * v[:, None]) ** 2).sum((1, 2)),
    "moments": lambda u, v, w: ((u[:, :, None] * v[:, None]) ** 2).sum(0),
    "weighted": lambda u, v, w: (u[:, :, None] * v[:, None] * w[:, None, None]).sum(0),
}


@pytest.mark.parametrize("total", OUTER.values(), ids=OUTER)
@pytest.mark.parametrize(("dtype", "small", "large"), [("f4", 1e-24, 1e12), ("f4", 1e-20, 1e30), ("f8", 1e-170, 1e200)])
def test_factoring_keeps_the_range_of_an_outer_product(total, dtype, small, large):
    u, v = np.random.default_rng(0).uniform(1, 2, (2, 16, 32)) * np.array([small, large])[:, None, None]
    operands = [x.astype(dtype) for x in (u, v, np.full(16, small if small * large > 1 else large))]
    np.testing.assert_allclose(
        murni.jit(total)(*(jnp.asarray(x, dtype) for x in operands)), total(*operands), rtol=1e-5
    )


@pytest.mark.parametrize(("dtype", "scales"), [("f4", [1e-15, 1e10]), ("f8", [1e-100, 1e100])])
@pytest.mark.parametrize("axis", [0, 2])
def test_factoring_keeps_rows_of_unlike_scales(dtype, scales, axis):
    def total(u, v):
        return ((u[:, :, None] * v[:, None]) ** 2).sum(axis)

    u, v = np.array([scales * 32] * 8, dtype), np.full((8, 64), 1e5, dtype)
    np.testing.assert_allclose(murni.jit(total)(jnp.asarray(u, dtype), jnp.asarray(v, dtype)), total(u, v), rtol=1e-5)


BIG = np.array([5_000_000_123])
OVERFLOWS = {
    "argument": lambda: murni.jit(lambda x: x)(BIG),
    "mapped": lambda: murni.vmap(lambda x: x)(BIG),
    "tensor": lambda: jnp.ones(1, int) + torch.tensor(BIG),
    "operand": lambda: jnp.ones(1, int) + BIG,
    "list": lambda: jnp.array([BIG[0], 1]),
    "unsigned": lambda: jnp.asarray(BIG.astype("u8")),
    "update": lambda: jnp.ones(1, int).at[0].set(BIG[0]),
    "padding": lambda: jnp.pad(jnp.ones(1, int), 1, constant_values=BIG[0]),
    "randint": lambda: random.randint(random.key(0), (), 0, 9 * 10**9),
    "poisson": lambda: random.poisson(random.key(0), 1e10),
    "narrow randint": lambda: murni.jit(lambda n: random.randint(random.key(0), (), 0, n, "int8"))(300),
}
SUMS = {
    "sum": jnp.sum,
    "negative": lambda x: (-x).sum(0, keepdims=True),
    "cumsum": jnp.cumsum,
    "cumulative_sum": jnp.cumulative_sum,
    "lax": lambda x: lax.cumsum(x),
    "ufunc": jnp.add.reduce,
    "trace": lambda x: jnp.trace(jnp.diag(x)),
    "segments": lambda x: ops.segment_sum(x, jnp.zeros(3, int), 1),
    "bincount": lambda x: jnp.bincount(jnp.zeros(3, int), x, length=1),
    "mapped": lambda x: murni.vmap(jnp.sum)(jnp.stack([x * 0, x])),
    "reduce": lambda x: lax.reduce(x, 0, lax.add, (0,)),
    "window": lambda x: lax.reduce_window(x, 0, lax.add, (3,)),
    "psum": murni.vmap(lambda x: lax.psum(x, "i"), axis_name="i"),
    "reduceat": lambda x: jnp.add.reduceat(x, jnp.array([0])),
    "bytes": lambda x: jnp.cumsum((x >> 23).astype("uint8")),
}


@pytest.mark.parametrize("program", OVERFLOWS.values(), ids=OVERFLOWS)
def test_an_integer_that_does_not_fit_is_refused(program):
    with pytest.raises(OverflowError, match=r"(?s)int64.*test_digits"):
        program()


@MODES
@pytest.mark.parametrize("total", SUMS.values(), ids=SUMS)
def test_a_sum_that_does_not_fit_is_refused(total, mode):
    with pytest.raises(OverflowError, match=r"(?s)The sum -?\d+ does not fit.*int64"):
        mode(total)(jnp.full(3, 2**30, "int32"))


def test_sums_that_fit_or_are_modular_are_left_alone():
    x = jnp.array([2**30, 2**30, -(2**30)])
    assert (x.sum(), x.sum().dtype, abs(x).sum(dtype="int64"), (x + x)[0]) == (2**30, np.int32, 3 * 2**30, -(2**31))
    assert jnp.full(5, 2**30, "uint32").sum() == 2**30
    assert random.randint(random.key(0), (), 0, 256, "uint8").dtype == np.uint8
    assert "check" not in str(murni.make_jaxpr(lambda x: (x > 0).sum() + x.astype("int8").sum())(x))
    with murni.config.strict(False):
        assert abs(x).sum() == -(2**30)


MASKED = np.ma.masked_equal([1, 2, 0], 0)
TAKERS = [
    *(jnp.mean, jnp.asarray, murni.jit(jnp.mean), murni.vmap(jnp.sin), murni.device_put, lambda x: jnp.array([x, x])),
    *(
        lambda x: jnp.ones(3) * x,
        lambda x: x * jnp.ones(3),
        lambda x: jnp.ones(3)[x],
        lambda x: jnp.take(jnp.ones(3), x),
    ),
    *(
        lambda x: jnp.astype(x, float),
        lambda x: lax.convert_element_type(x, float),
        lambda x: jnp.repeat(jnp.ones(3), x),
    ),
    *(lambda x: data.Batches(x, 3), lambda x: data.pad([x]), lambda x: data.Buckets([x], 1), jnp.from_dlpack),
]


@pytest.mark.parametrize("take", TAKERS)
def test_a_masked_array_is_refused(take):
    with pytest.raises(TypeError, match=r"masked.*\.filled\("):
        take(MASKED)


def test_without_strictness_only_an_array_with_masked_values_is_refused():
    with settings.using(strict=False):
        assert jnp.asarray(np.ma.array([1, 2], mask=[False, False])).tolist() == [1, 2]
        with pytest.raises(TypeError, match="masked"):
            jnp.asarray(MASKED)


def test_a_masked_array_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match=r"masked.*\.filled\("):
        store.save(tmp_path / "state", {"x": MASKED})


def test_other_libraries_get_a_copy_unless_they_insist():
    x = jnp.arange(4.0)
    for take in (torch.as_tensor, torch.from_dlpack, torch.asarray):
        take(x).mul_(0)
    np.from_dlpack(x)[:] = 0
    assert x.tolist() == [0, 1, 2, 3]
    view = np.from_dlpack(x, copy=False)
    assert np.shares_memory(view, np.asarray(x)) and not view.flags.writeable
    with pytest.raises(BufferError):
        np.from_dlpack(x[::-1], copy=False)


@MODES
def test_tensors_are_operands(mode):
    plain = torch.tensor([1.0, 2])
    for t in (plain, plain.bfloat16(), plain.clone().requires_grad_(), plain.double(), plain.cfloat().conj().real):
        for function in (lambda x, t: x * t, lambda x, t: t * x, jnp.multiply, lambda x, t: x * jnp.stack([t, t])[0]):
            assert mode(function)(jnp.ones(2), t).tolist() == [1, 2]
    assert jnp.arange(3)[torch.tensor([2])] == 2
