"""`explain`: its figures against counts by hand, and its source lines in every stage."""

import functools

import numpy as np
import pytest

import murni
from murni import ShapeDtypeStruct, lax, nn
from murni import numpy as jnp


def shape(*sizes):
    return ShapeDtypeStruct(sizes, np.float32)


def model(x, w):
    product = x @ w
    order = jnp.sort(x[0])
    return jnp.tanh(product).sum(axis=1), order


PRODUCT, SORT, TANH = (model.__code__.co_firstlineno + n for n in (1, 2, 3))


@pytest.fixture(scope="module")
def explained():
    return murni.explain(model, shape(512, 64), shape(64, 64))


def test_it_prints_a_summary_with_the_lines_of_each_kernel(capsys):
    explanation = murni.explain(model, shape(512, 64), shape(64, 64))
    printed = capsys.readouterr().out
    assert printed == f"{explanation}\n" and "model(float32[512,64], float32[64,64])" in printed
    (fused,) = (kernel for kernel in explanation.kernels if "product" in kernel.kind)
    assert {source.line for source in fused.sources} == {PRODUCT, TANH}
    assert f"test_explain.py:{PRODUCT},{TANH}" in printed


def test_arithmetic_bytes_and_memory():
    product = murni.explain(jnp.matmul, shape(300, 70), shape(70, 50))
    assert product.flops == 2 * 300 * 70 * 50
    size, scaled = 100_003, murni.explain(lambda x, y: 2 * x + jnp.exp(y), shape(100_003), shape(100_003))
    assert (scaled.flops, scaled.bytes, scaled.peak_bytes) == (3 * size, 12 * size, 12 * size)
    assert not scaled.copies and not scaled.collectives


def test_loops_multiply_the_work_or_say_that_they_cannot():
    counted = murni.explain(lambda x: lax.fori_loop(0, 7, lambda _, x: jnp.sin(x), x), shape(1000))
    assert counted.flops == 7000 and "while_loop" not in str(counted)
    assert "one step of each while_loop" in str(
        murni.explain(lambda x: lax.while_loop(lambda x: x[0] < 1, jnp.sin, x), shape(1000))
    )


def test_a_copy_says_why_and_donation_removes_it():
    def update(cache, row):
        return cache.at[3].set(row)

    kept = murni.explain(update, shape(100, 100), shape(100))
    assert (kept.copies[0].bytes, "donate it" in kept.copies[0].reason) == (40_000, True)
    assert [source.line for source in kept.copies[0].sources] == [update.__code__.co_firstlineno + 1]
    donated = murni.explain(murni.jit(update, donate_argnums=0), shape(100, 100), shape(100))
    assert all(copy.bytes <= 400 for copy in donated.copies) and kept.peak_bytes - donated.peak_bytes == 40_000


def test_every_stage_knows_every_line(explained):
    names = list(explained.stages)
    assert (names[0], *names[-4:]) == ("trace", "run concurrently", "loop IR", "LLVM IR", "assembly")
    for stage in names:
        product, tanh = (explained.lines_for(stage, line) for line in (PRODUCT, TANH))
        assert product and tanh and product != tanh, stage
        assert explained.lines_for(stage, SORT) and not explained.lines_for(stage, PRODUCT, "other.py")
    assert any("dot(" in line for line in explained.lines_for("trace", PRODUCT))
    assert not any("fdiv" in line for line in explained.lines_for("LLVM IR", PRODUCT))
    assert any("fdiv" in line for line in explained.lines_for("LLVM IR", TANH))
    assert any("div" in line for line in explained.lines_for("assembly", TANH))
    with pytest.raises(KeyError, match="Choose from"):
        explained.stages["nonsense"]


def test_shared_expressions_are_written_once():
    explanation = murni.explain(lambda x: functools.reduce(lambda x, _: x * x + x, range(40), x), shape(100))
    assert len(explanation.stages["loop IR"]) < 50_000


def test_static_arguments_methods_and_modules():
    power = murni.jit(lambda x, n: functools.reduce(jnp.multiply, [x] * n), static_argnames="n")
    assert murni.explain(power, shape(1000), n=4).flops == 3000
    assert murni.explain(functools.partial(power, n=3), np.ones(1000)).flops == 2000
    layer = murni.eval_shape(lambda: nn.Linear(300, 200, use_bias=False, key=murni.random.key(0)))
    for function in (layer, layer.__call__):
        assert murni.explain(function, shape(300)).flops == 2 * 300 * 200


def test_nothing_runs_and_no_memory_is_needed():
    def noisy(x):
        murni.debug.callback(pytest.fail, x[0, 0])
        return x + 1

    assert murni.explain(noisy, shape(10**6, 10**6)).buffers[0].type.nbytes == 4 * 10**12


def test_a_result_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match=r"Write explain\(f, x\)"):
        murni.explain(jnp.ones(3))


def test_the_speed_up_counts_forks_and_serial_kernels():
    def gains(function, *shapes):
        return murni.explain(function, *(shape(*own) for own in shapes)).speed_ups

    product = gains(jnp.matmul, (2048, 2048), (2048, 2048))
    assert 15 < product[16] <= 16 and 50 < product[64] <= 64
    assert gains(jnp.cumprod, (1_000_000,)) == {16: 1, 64: 1}
    both = gains(lambda x: jnp.cumprod(jnp.tanh(x @ x).ravel()), (1024, 1024))
    assert 2 < both[16] < 10
    forking = gains(lambda x: lax.fori_loop(0, 99, lambda _, x: jnp.sin(x[::-1]), x), (40_000,))
    assert 2 < forking[64] < 16
