"""Products and sums: awkward sizes against NumPy, the accuracy of long sums, and bits that no thread count changes."""

import numpy as np
import pytest
from compiler.harness import (
    TARGETS,
    array,
    assert_close,
    eagerly,
    normal,
    output_of,
    run_for,
    runnable,
    start_python,
    translated,
)

import murni.numpy as mnp
from murni import jit
from murni.compiler.cpu import target
from murni.core import dtypes
from murni.runtime.native import loader

SIZES = [
    (1, 1, 1),
    (1, 700, 257),
    (513, 301, 1),
    (3, 5, 1025),
    (7, 70_001, 9),
    (2049, 6, 17),
    (97, 2500, 65),
    (250, 249, 251),
]


def whole_numbers(shape, dtype, seed):
    """Small enough that every order of summation gives the same result, so one wrong term shows."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.integers(-3, 4, shape)
    return (values + 1j * rng.integers(-3, 4, shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


@pytest.mark.parametrize("cpu", ["host", "avx2"])
@pytest.mark.parametrize(("m", "k", "n"), SIZES)
def test_awkward_sizes_in_every_transposed_form(m, k, n, cpu):
    a, b = whole_numbers((m, k), np.float32, 0), whole_numbers((k, n), np.float32, 1)

    def forms(a, b, at, bt):
        return a @ b, at.T @ b, a @ bt.T, at.T @ bt.T, (bt @ a.T).T

    for found in run_for(runnable(cpu), forms, *(array(x.copy()) for x in (a, b, a.T, b.T))):
        np.testing.assert_array_equal(found, a @ b)


@pytest.mark.parametrize(
    "dtype", [d for d in dtypes.KINDS if d not in (dtypes.key, dtypes.bool_, *dtypes.SMALL)], ids=str
)
def test_every_dtype(dtype):
    a, b = whole_numbers((67, 301), dtype, 0), whole_numbers((45, 301), dtype, 1)
    wide = np.float32 if dtype in dtypes.HALVES else dtype  # Half types are rounded only once, at the end.
    assert_close(jit(lambda a, b: a @ b.T)(array(a), array(b)), (a.astype(wide) @ b.T.astype(wide)).astype(dtype), 0)


@pytest.mark.parametrize(
    "signature",
    ["bik,bkj->bij", "ibk,jkb->jbi", "bik,kj->bij", "bik,bij->kj", "bik,bik->b", "kib,bjk->ij", "bik,k->ib"],
)
def test_batched_contractions_with_an_epilogue(signature):
    sizes = {"b": 5, "i": 131, "j": 70, "k": 93}
    sides = signature.split("->")[0].split(",")
    a, b = (whole_numbers([sizes[c] for c in side], np.float32, n) for n, side in enumerate(sides))
    found = jit(lambda a, b: mnp.maximum(mnp.einsum(signature, a, b[::-1]), 0) + 1)(a, b)
    np.testing.assert_array_equal(found, np.maximum(np.einsum(signature, a, b[::-1]), 0) + 1)


LONG_SUMS = {
    "all": lambda x: x.sum(),
    "squares": lambda x: x @ x,
    "few columns": lambda x: x.reshape(-1, 3).sum(0),
    "many columns": lambda x: x.reshape(-1, 48).sum(0),
    "few rows": lambda x: x.reshape(2, -1).sum(1),
    "ragged": lambda x: x.reshape(2, 3, -1)[:, :, 1:].sum((0, 2)),
    "middle": lambda x: x.reshape(2, -1, 16).sum(1),
    "product": lambda x: x.reshape(-1, 6).T @ x.reshape(-1, 6),
    "running": lambda x: x.cumsum()[::100_000],
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_keep_their_digits(name):
    """Equal terms are the worst case, as their rounding errors do not cancel. One accumulator is off by percents."""
    x = np.full(3 << 21, 0.1, np.float32)
    np.testing.assert_allclose(jit(LONG_SUMS[name])(x), LONG_SUMS[name](x.astype(np.float64)), rtol=4e-5)


def test_a_long_sum_of_halves_does_not_stall():
    for half in dtypes.HALVES:
        assert jit(mnp.sum)(array(np.ones(2**15, half))) == 2**15


def test_a_recomputed_value_equals_the_maximum_of_its_row():
    def matches(x, w, b):
        y = mnp.tanh(x * w + b) * w - b
        return (y == y.max(1, keepdims=True)).any(1).all(), (y == y.max(0)).any(0).all()

    assert all(jit(matches)(normal(700, 301), normal(301), normal(700, 1)))


TRAINING = """
    import hashlib, murni.nn, murni.random
    from compiler.harness import normal
    from programs import Program

    def loss(weights, tokens):
        table, w, kernel = weights
        x = table[tokens]
        x = murni.nn.softmax(x @ x.mT / 8) @ x
        x = lax.conv(x.reshape(4, 4, 129, 96), kernel, (1, 1), "SAME").reshape(-1, 96)
        x = lax.scan(lambda h, _: (mnp.tanh(h @ w / 10), None), x - x.mean(0), length=3)[0]
        return (mnp.cumsum(mnp.sort(x), 0) ** 2).mean()

    weights, tokens = (normal(50, 96), normal(96, 96), normal(4, 4, 3, 3)), np.arange(16 * 129).reshape(16, -1) % 50
    results = [jit(murni.value_and_grad(loss))(weights, tokens), jit(lambda x: (x.sum(), x.T @ x))(normal(100_003, 7))]
    results += [jit(program)(*program.arguments()) for program in (Program(seed, large=True) for seed in range(4))]
    digests = [hashlib.sha256(x.tobytes()).hexdigest() for x in murni.tree.leaves(results)]
    print(murni.runtime.native.library.runtime().threads, *digests)
"""


def test_the_same_bits_with_any_number_of_threads():
    """Without the disk cache, so that each count compiles for itself."""
    children = [start_python(TRAINING, MURNI_NUM_THREADS=count, MURNI_CACHE_DIR="") for count in (1, 2, 5)]
    counts, *digests = zip(*(output_of(child).split() for child in children), strict=True)
    assert counts == ("1", "2", "5")
    assert [len(set(digest)) for digest in digests] == [1] * 22


@pytest.mark.parametrize(
    ("shape", "kinds", "cpu"),
    [
        *(
            (shape, "bb", "host")
            for shape in [(64, 128, 96), (17, 50, 19), (300, 64, 2), (40, 33, 70), (100, 520, 300)]
        ),
        *(((45, 66, 140), kinds, cpu) for kinds in ["bB", "Bb", "BB", "hh", "HH", "hB"] for cpu in ("host", "avx2")),
        *(((33, 35, 20), "bb", cpu) for cpu in ("sse2", "avx2", "avx512")),
    ],
)
def test_products_of_narrow_integers_are_exact(shape, kinds, cpu):
    rng, limits = np.random.default_rng(0), [*map(np.iinfo, kinds)]
    x, y = (rng.integers(own.min, own.max, size, own.dtype, True) for own, size in zip(limits, [shape[:2], shape[1:]]))
    x[0], y[:, 0], x[1], y[:, 1] = limits[0].min, limits[1].min, limits[0].max, limits[1].max

    def products(x, y, transposed):
        return [x.astype(mnp.int32) @ own.astype(mnp.int32) for own in (y, transposed.T)]

    for found in run_for(runnable(cpu), products, array(x), array(y), array(y.T.copy())):
        np.testing.assert_array_equal(found, (x.astype(np.int64) @ y.astype(np.int64)).astype(np.int32))


@pytest.mark.parametrize(
    "shape", [(3, 50, 72, 45), (1, 130, 512, 200), (2, 16, 64, 16), (1, 1000, 96, 64), (1, 16, 130, 515)]
)
def test_bfloat16_products_sum_in_float32(shape):
    batch, rows, terms, columns = shape
    x, y = (normal(batch, *sides).astype(mnp.bfloat16) for sides in [(rows, terms), (terms, columns)])
    found = jit(lambda x, y: mnp.matmul(x, y, preferred_element_type=mnp.float32))(x, y)
    np.testing.assert_allclose(found, np.asarray(x, np.float64) @ np.asarray(y, np.float64), atol=1e-4)


def test_the_matrix_unit_takes_products_of_bytes():
    features = f"{TARGETS['avx512'].processor.features},+avx512vnni,+amx-tile,+amx-int8"
    cpu, x = target.describe(TARGETS["avx512"].processor._replace(features=features)), mnp.ones((128, 256), mnp.int8)
    texts = translated(lambda x, y: mnp.matmul(x, y.T, preferred_element_type=mnp.int32), x, x, cpu=cpu).texts
    assert any("tdpb" in loader.assembly(text, cpu.processor) for text in texts)


def test_a_narrow_weight_is_widened_a_panel_at_a_time():
    def layer(x, w, scales):
        return mnp.tanh(x @ (w.astype(mnp.float32) * scales))

    w = array(np.random.default_rng(0).integers(-127, 128, (520, 300), np.int8))
    arguments = normal(50, 520), w, normal(300) / 1000
    assert translated(layer, *arguments).module.arena.size < w.size
    assert_close(jit(layer)(*arguments), eagerly(layer, *arguments), 1e-5)


@pytest.mark.parametrize("instruction", target.DOT_INSTRUCTIONS, ids=repr)
def test_a_dot_instruction_needs_only_its_entry(instruction):
    bits = max(dict(instruction.intrinsics))
    base = TARGETS["aarch64" if instruction.feature == "dotprod" else {128: "sse2", 256: "avx2", 512: "avx512"}[bits]]
    cpu = target.describe(base.processor._replace(features=f"{base.processor.features},+{instruction.feature}"))
    x = mnp.ones((64, 64), instruction.operands[0])
    texts = translated(lambda x, y: mnp.matmul(x, y, preferred_element_type=instruction.result), x, x, cpu=cpu).texts
    assert any(instruction.name in loader.assembly(text, cpu.processor) for text in texts)
