"""The graph printer and verifier, and walks over deep graphs."""

import subprocess
import sys

import numpy as np
import pytest

import murni
from murni import lax
from murni.core.graph import Graph, Op, Var, pruned
from murni.core.printing import format_graph
from murni.core.types import ArrayType
from murni.core.verify import verify
from murni.errors import VerificationError

X = np.ones(3, np.float32)


def graph_of(function, *args):
    return murni.make_jaxpr(function)(*args).graph


def test_a_graph_prints_an_operation_a_line_with_bodies_indented():
    traced = murni.make_jaxpr(lambda xs: lax.scan(lambda c, x: (lax.add(c, x), None), np.float32(1), lax.sin(xs))[0])
    assert str(traced(X)).splitlines() == [
        "graph(%0: float32[3]):",
        "  %1: float32[3] = sin(%0)",
        "  %2: float32[] = scan(1.0, %1, constants=0, carries=1, length=3, reverse=False)",
        "    body(%3: float32[], %4: float32[]):",
        "      %5: float32[] = add(%3, %4)",
        "      return %5",
        "  return %2",
    ]


def test_operations_keep_the_users_line_through_transformations():
    def model(x):
        return lax.sin(x)

    text = format_graph(graph_of(murni.vmap(murni.grad(murni.checkpoint(model))), X), sources=True)
    (line,) = [line for line in text.splitlines() if "cos(" in line]
    assert line.endswith(f"# test_graphs.py:{model.__code__.co_firstlineno + 1}")


def test_the_verifier_accepts_transformed_graphs_and_finds_each_kind_of_fault():
    def looped(x):
        return lax.while_loop(lambda x: x < 9, lambda x: lax.cond(x > 2, lax.exp, lambda x: x + 1, x), x)

    verify(graph_of(murni.vmap(murni.grad(looped)), X))
    graph = graph_of(lambda x: lax.cos(lax.sin(x)), X)
    (first, second), integers = graph.ops, Var(ArrayType((3,), np.dtype(np.int32)))
    faults = {
        "before it is defined": Graph(graph.inputs, [second, first], graph.outputs),
        "defined twice": Graph(graph.inputs, [first, first, second], graph.outputs),
        "rejects its operands": Graph([integers], [Op(first.primitive, [integers], {}, first.outputs, None)], []),
        r"not \[int32": Graph(graph.inputs, [Op(first.primitive, first.inputs, {}, [integers], None)], []),
    }
    for words, faulty in faults.items():
        with pytest.raises(VerificationError, match=words):
            verify(faulty)
    (call,) = graph_of(murni.jit(lax.sin), X).ops
    outer = Op(call.primitive, call.inputs, call.params | {"body": faults["defined twice"]}, call.outputs, None)
    with pytest.raises(VerificationError, match="defined twice"):
        verify(Graph(call.inputs, [outer], call.outputs))


def test_pruning_keeps_effects():
    graph = pruned(graph_of(lambda x: (lax.sin(x), murni.debug.print("{}", lax.cos(x)), x)[2], X))
    assert [op.primitive.name for op in graph.ops] == ["cos", "notify"]


def test_a_chain_deeper_than_pythons_stack_differentiates():
    def chain(x):
        x = lax.sqrt(x)
        for _ in range(sys.getrecursionlimit() + 100):
            x = lax.rev(x, [0])
        return lax.select(np.array([False, True, False]), x, 0.0).sum()

    assert murni.grad(chain)(np.float32([0, 1, 0])).tolist() == [0, 0.5, 0]


def test_importing_the_package_loads_nothing_heavy():
    script = """
import sys, murni
assert not {"jax", "scipy", "torch", "pdb", "murni.nn"} & set(sys.modules), sorted(sys.modules)
assert murni.ops.segment_sum and not hasattr(murni, "missing")
assert all(hasattr(murni, name) for name in murni.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
