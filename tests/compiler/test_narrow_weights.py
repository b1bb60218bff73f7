"""Products with weights that are stored narrower than they are used."""

import numpy as np
import pytest
from combinations.guards import guard_pages
from compiler.harness import array, normal, run_for, runnable, translated

import murni
import murni.numpy as mnp
from murni import lax, nn
from murni.compiler.cpu import cost_model
from murni.compiler.cpu.ir.program import Kernel


def integers(top, *shape):
    return array(np.random.default_rng(2).integers(-top, top, shape).astype(np.int8))


def in_groups(rows, columns):
    stored = integers(128, rows, columns // 32, 32), normal(rows, columns // 32, 1)
    return stored, lambda codes, scales: (codes * scales).reshape(rows, columns)


def by_row(rows, columns):
    return (integers(128, rows, columns), normal(rows, 1)), lambda codes, scales: scales * codes


def by_column(rows, columns):
    return (integers(128, columns, rows), normal(rows)), lambda codes, scales: (codes * scales).T


def nibbles(rows, columns):
    def decode(codes, scales):
        return (lax.bitcast_convert_type(codes, mnp.int4).astype("float32") * scales).reshape(rows, columns)

    return (integers(128, rows, columns // 32, 16), normal(rows, columns // 32, 1, 1)), decode


def halves(rows, columns):
    return (mnp.asarray(normal(rows, columns), "bfloat16"),), lambda w: w


def quantized(bits, dtype="float32", **options):
    return lambda *shape: (nn.quantize([mnp.asarray(normal(*shape), dtype)], bits=bits, **options), nn.merge)


FORMATS = {own.__name__: own for own in (in_groups, by_row, by_column, nibbles, halves)}
FORMATS |= {"8": quantized(8), "4": quantized(4), "4 across": quantized(4, axis=-2), "4 half": quantized(4, "bfloat16")}


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    monkeypatch.setattr(cost_model, "CACHED_WEIGHTS", 0)


def product(name, count, rows, columns):
    """A function, its arguments, and a check of its result."""
    stored, decode = FORMATS[name](rows, columns)
    x = mnp.asarray(normal(count, columns, seed=1), (weight := decode(*stored)).dtype)
    expected = np.asarray(x, np.float64) @ np.asarray(weight, np.float64).T

    def check(found):
        distance = np.abs(np.asarray(found, np.float64) - expected).max() / np.abs(expected).max()
        assert distance < (1e-5 if x.dtype == np.float32 else 1e-2)

    return (lambda x, *stored: x @ decode(*stored).T), (x, *stored), check


@pytest.mark.parametrize(("count", "rows", "columns"), [(1, 144, 288), (5, 131, 160), (40, 192, 192)])
@pytest.mark.parametrize("name", FORMATS)
def test_products(name, count, rows, columns):
    function, arguments, check = product(name, count, rows, columns)
    with guard_pages(at_start=False):
        check(murni.jit(function)(*arguments))


@pytest.mark.parametrize("cpu", ["sse2", "avx2"])
@pytest.mark.parametrize(("name", "count"), [("4", 1), ("8", 3), ("nibbles", 2), ("4 half", 33)])
def test_other_processors(name, count, cpu):
    function, (x, *stored), check = product(name, count, 144, 256)
    leaves, structure = murni.tree.flatten(stored)
    check(*run_for(runnable(cpu), lambda x, *leaves: function(x, *structure.unflatten(leaves)), x, *leaves))


@pytest.mark.parametrize(("name", "count"), [("4", 3), ("4", 11), ("in_groups", 37), ("4 half", 37)])
def test_a_named_batch(name, count):
    function, (x, *stored), check = product(name, count, 144, 256)
    with guard_pages(at_start=False):
        check(murni.jit(lambda x, stored: function(x, *stored), shapes=("b, _", None))(x, stored))


@pytest.mark.parametrize(("count", "cached"), [(2, 0), (40, 0), (130, 2)])  # One count, one cached program.
def test_donated_operands_are_decoded_before_they_are_replaced(count, cached, monkeypatch):
    monkeypatch.setattr(cost_model, "CACHED_WEIGHTS", cached)

    def decode(codes, scales):
        return ((codes[0].astype("float32").reshape(97, 8, 32) - 3) * scales).reshape(97, 256)[3:-2].T

    def step(x, codes, scales):
        old = decode(codes, scales)
        codes, scales = codes.at[0].set(codes[2]), scales * 2
        return x @ decode(codes, scales / 4) * 3 + x @ old, codes, scales

    x, codes, scales = (
        np.array(normal(count, 256, seed=1)),
        np.array(integers(128, 3, 97, 256)),
        np.array(normal(97, 1, 1)),
    )
    expected = np.float64(x) @ (1.5 * decode(codes[2:], scales) + decode(codes, scales))
    found = murni.jit(step, donate_argnums=(1, 2))(x, mnp.array(codes), mnp.array(scales))[0]
    assert np.abs(np.asarray(found) - expected).max() < 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("count", [1, 4, 64])
@pytest.mark.parametrize("name", ["in_groups", "4", "halves"])
@pytest.mark.parametrize("use", ["once", "in a loop", "gradient"])
def test_weights_are_never_all_held_wide(use, name, count):
    stored, decode = FORMATS[name](512, 512)
    leaves, structure = murni.tree.flatten([stored] * 8)

    def layers(x, *leaves):
        for own in structure.unflatten(leaves):
            x = mnp.tanh(x @ decode(*own).T)
        return x

    function = {
        "once": layers,
        "in a loop": lambda x, *leaves: lax.fori_loop(0, 9, lambda _, x: layers(x, *leaves), x),
        "gradient": murni.grad(lambda *arguments: layers(*arguments).sum()),
    }[use]
    x = mnp.zeros((count, 512), decode(*stored).dtype)
    packed = 4 << 20 if (use, name) == ("in a loop", "halves") else 0  # For a dot instruction, and no wider.
    assert translated(function, x, *leaves).module.arena.size < (1 << 19 if count < 64 else (4 << 20) + packed)


def test_a_few_rows_read_each_code_once_and_scale_each_group_once():
    function, (x, weight), _ = product("4 half", 4, 512, 512)
    leaves, structure = murni.tree.flatten(weight)
    translation = translated(lambda x, *leaves: function(x, structure.unflatten(leaves)), x, *leaves)
    ((nest, plan),) = [(nest, plan) for nest, plan in translation.module.schedules.values() if nest.decoded]
    assert plan.groups and plan.streams and nest.parallel_axes[0].extent == 4
    assert max(kernel.tasks for kernel in translation.steps(Kernel)) >= 16
