"""A function that gains nothing from inlining is compiled once, however often it is called."""

import numpy as np
import pytest
from combinations.guards import guard_pages
from compiler.harness import assert_close, eagerly, normal, translated

import murni
import murni.nn
import murni.numpy as mnp
from murni import lax
from murni.compiler.cpu.ir.program import Call


def block(x, up, down, rows):
    h = murni.nn.gelu(murni.nn.standardize(x) @ up / 16)
    h = lax.fori_loop(0, 2, lambda _, h: mnp.tanh(h[::-1]), h)
    return x + (h @ down / 32)[rows] + np.arange(x.shape[1], dtype=np.float32) / 99, h.sum()


def model(wrap, count=4):
    layer = wrap(block)

    def loss(x, up, down, rows):
        for _ in range(count):
            x, _ = layer(x, up, down, rows)
        return (x**2).mean()

    return loss


ARGUMENTS = normal(64, 256), normal(256, 1024), normal(1024, 256), mnp.arange(64)[::-1]


@pytest.mark.parametrize("wrap", [murni.jit, murni.checkpoint])
def test_equal_layers_are_one_function(wrap):
    translation = translated(model(wrap), *ARGUMENTS)
    (callee,) = translation.program.callees
    assert len(translation.steps(Call)) == 4 and len(callee.outputs) == 1
    with guard_pages(at_start=False):
        assert_close(murni.jit(model(wrap))(*ARGUMENTS), eagerly(model(wrap), *ARGUMENTS)[0])


def test_checkpointed_layers_share_their_backward_pass():
    gradient = murni.grad(model(murni.checkpoint))
    assert len(translated(gradient, *ARGUMENTS).steps(Call)) == 8
    assert_close(murni.jit(gradient)(*ARGUMENTS), eagerly(gradient, *ARGUMENTS)[0], 1e-3)


def test_what_gains_from_fusion_is_inlined():
    assert not translated(murni.grad(model(murni.jit), (0, 1)), *ARGUMENTS).steps(Call)
    assert not translated(model(murni.jit, 2), *ARGUMENTS).steps(Call)
    assert not translated(model(murni.jit), normal(64, 8), normal(8, 8), normal(8, 8), ARGUMENTS[-1]).steps(Call)


def test_checks_and_reports_reach_into_a_call():
    with pytest.raises(IndexError, match=r"test_shared_calls\.py"):
        murni.jit(model(murni.jit))(*ARGUMENTS[:3], ARGUMENTS[-1] + 1)
    shared, inlined = (murni.explain(model(wrap), *ARGUMENTS) for wrap in (murni.jit, lambda f: f))
    assert shared.flops == pytest.approx(inlined.flops, rel=0.01)
    assert any(kernel.runs == 4 for kernel in murni.profile(model(murni.jit), *ARGUMENTS).kernels)
