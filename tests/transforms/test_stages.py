"""Compiling ahead of the first call, and what stays shared under `vmap`."""

import dataclasses

import numpy as np
import pytest

import murni
from murni import lax
from murni import numpy as jnp
from murni.compiler.cpu import pipeline


def test_a_compiled_function_neither_traces_nor_compiles_again(monkeypatch):
    traces, settings = [], {"shift": 1.0}

    def function(x, power, *, scale):
        traces.append(1)
        return {"y": scale * x**power + settings["shift"]}

    lowered = murni.jit(function, static_argnums=1).lower(murni.ShapeDtypeStruct((3,), "f4"), 2, scale=1.0)
    assert lowered.out_info == {"y": murni.ShapeDtypeStruct((3,), "f4")}
    assert "integer_pow" in lowered.as_text() and "stablehlo.multiply" in lowered.as_text("stablehlo")
    compiled, count = lowered.compile(), len(traces)
    assert compiled.memory_analysis()[:2] == (16, 12)
    with monkeypatch.context() as patch:
        patch.delattr(pipeline, "build")
        for _ in range(3):
            assert compiled(np.float32([1, 2, 3]), scale=2.0)["y"].tolist() == [3, 9, 19]
    assert len(traces) == count
    with pytest.raises(TypeError, match=r"compiled for.*float32\[3\].*got.*float32\[4\]"):
        compiled(jnp.ones(4), scale=2.0)
    with pytest.raises(TypeError, match="cannot be transformed"):
        murni.vmap(lambda x: compiled(x, scale=2.0))(jnp.ones((2, 3)))
    settings["shift"] = 0.0
    assert compiled(jnp.ones(3), scale=2.0)["y"].tolist() == [2, 2, 2]


def test_sharded_arguments_compile_ahead():
    x = murni.sharding.data_parallel(jnp.arange(16.0))
    assert murni.jit(jnp.sum).lower(x).compile()(x) == 120


def test_a_static_values_own_equality_decides():
    @dataclasses.dataclass(frozen=True)
    class Named:
        name: str
        note: object

        def __eq__(self, other):
            return self.name == other.name

        def __hash__(self):
            return hash(self.name)

    @dataclasses.dataclass(frozen=True)
    class Plain:
        value: object

    traces = []
    function = murni.jit(lambda own: traces.append(1))
    for own in (Named("a", 1), Named("a", 2), Named("b", 2), Plain(1), Plain(1), Plain(1.0)):
        function(own)
    assert len(traces) == 4


def test_what_passes_through_a_batched_branch_or_loop_stays_shared():
    def branch(flag, w):
        return lax.cond(flag, lambda w: (w, w.sum()), lambda w: (w, -w.sum()), w)

    def loop(n, w):
        return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1], c[2] @ c[1]), (0, w, jnp.ones(2)))[1:]

    w = 2 * jnp.eye(2)
    same, sums = murni.vmap(branch, (0, None), (None, 0))(jnp.array([True, False]), w)
    assert (same == w).all() and sums.tolist() == [4, -4]
    mapped = murni.vmap(loop, (0, None), (None, 0))
    assert mapped(jnp.arange(3), w)[1][:, 0].tolist() == [1, 2, 4]
    assert murni.grad(lambda w: mapped(jnp.arange(3), w)[1].sum())(w).tolist() == [[5, 5], [5, 5]]
