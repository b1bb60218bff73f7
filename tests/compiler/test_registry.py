"""Every primitive has all its rules and a way to be compiled, and its factor rule fits its shapes."""

import functools
import importlib
import math
import pkgutil

import numpy as np
import pytest
from compiler.harness import array, assert_close, eagerly, normal, traced
from programs import ALL_DTYPES, Program

import murni
import murni.numpy as mnp
from murni import lax
from murni.compiler.cpu.lower import bufferize, index_maps
from murni.core import dtypes
from murni.core.graph import all_ops
from murni.core.primitive import registry
from murni.core.types import ArrayType
from murni.primitives.elementwise import ELEMENTWISE, convert
from murni.primitives.selection import argselect


def own_primitives():
    for module in pkgutil.walk_packages(murni.__path__, "murni."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    return dict(registry)


PRIMITIVES = own_primitives()  # Taken now, as other tests define primitives of their own while they run.

INTERNAL = {
    "constant",
    "host",
    "host_effect",
    "network",
    "word_dot",
    "short_fft",
    "masked_test",
    "task_number",
    "smallest",
    "spread",
    "collective",
    "start",
    "wait",
}
_MADE_LATE = "Only the compiler makes it, after every transformation."
_NO_OPERANDS = "It has no operands, so it never meets a tangent or a batch."
EXEMPT = {
    ("collective", "lowering"): "The pass that hides latency turns it into `start` and `wait`.",
    **{("bounded_scan", rule): "Padding makes it only where no transformation follows." for rule in ("jvp", "batch")},
    **{
        ("pipeline", rule): "The partitioner makes it, and turns it into loops itself."
        for rule in ("jvp", "batch", "factors", "lowering")
    },
    ("may_be_false", "lowering"): "The simplifier decides it.",
    ("sort", "lowering"): "The rewrites for the CPU turn it into `network`.",
    **{(name, rule): _MADE_LATE for name in INTERNAL for rule in ("jvp", "batch", "factors")},
    **{(name, rule): _NO_OPERANDS for name in ("iota", "axis_index", "size") for rule in ("jvp", "batch")},
    **{(name, "jvp"): "Its one operand is an integer, which has no tangent." for name in ("length", "extent")},
    ("length", "lowering"): "Padding replaces it when its graph is finished.",
    **{
        (name, "lowering"): "The vmap that names its axis replaces it."
        for name in ("axis_index", "all_gather", "all_sum", "match")
    },
}


def is_lowered(primitive):
    """Elementwise primitives have no table to look in, so the next test compiles each."""
    tabled = primitive.name in index_maps._RULES or hasattr(bufferize._Block, f"_lower_{primitive.name}")
    return tabled or primitive in ELEMENTWISE or primitive.expand or primitive.on_host


def test_no_rule_is_missing():
    missing = {(name, "lowering") for name, primitive in PRIMITIVES.items() if not is_lowered(primitive)}
    for rule in ("infer", "evaluate", "jvp", "batch", "factors"):
        missing |= {(name, rule) for name, primitive in PRIMITIVES.items() if getattr(primitive, rule) is None}
    assert missing == set(EXEMPT)


ARITIES = dict.fromkeys(["eq", "ne", "lt", "le", "and", "or", "xor", "complex", "threefry"], 2)
ARITIES |= dict.fromkeys(["add", "sub", "mul", "div", "rem", "max", "min", "atan2", "pow"], 2)
ARITIES |= dict.fromkeys(["shift_left", "shift_right_logical", "shift_right_arithmetic"], 2) | {"fma": 3}
WITH_PARAMETERS = {
    "select": lambda x: PRIMITIVES["select"].bind(mnp.arange(len(x)) % 2 == 0, x, x[::-1], masks=False),
    "convert": lambda x: [convert(x, dtype) for dtype in ALL_DTYPES],
    "bitcast": lambda x: x if x.dtype.kind in "bc" else PRIMITIVES["bitcast"].bind(x, dtype=dtypes.unsigned(x.dtype)),
}


def accepts(primitive, count, dtype):
    try:
        return bool(primitive.infer(*[ArrayType((), dtype)] * count))
    except TypeError:
        return False


@pytest.mark.parametrize("name", [name for name, p in PRIMITIVES.items() if p in ELEMENTWISE and not p.expand])
def test_an_elementwise_primitive_compiles_for_every_dtype_that_it_accepts(name):
    primitive, count = PRIMITIVES[name], ARITIES.get(name, 1)
    function = WITH_PARAMETERS.get(name) or (lambda x: primitive.bind(*[x, x[::-1], x][:count]))
    values = np.array([0.25, 0.5, 1.5, 2, 3, 7, 0.75]) + 0.5j
    operands = [
        array((values if dtype.kind == "c" else values.real).astype(dtype))
        for dtype in ALL_DTYPES
        if name in WITH_PARAMETERS or accepts(primitive, count, dtype)
    ]
    assert operands, f"Add {name} to ARITIES or WITH_PARAMETERS."

    def each(*xs):
        return [function(x) for x in xs]

    for found, expected in zip(murni.tree.leaves(murni.jit(each)(*operands)), eagerly(each, *operands), strict=True):
        assert_close(found, expected, 0.01 if expected.dtype in dtypes.HALVES else 1e-5)


def test_a_complex_number_converts_to_a_real_one_only_through_its_real_part():
    """The compiler would write both parts into a result that has room for one."""
    with pytest.raises(TypeError):
        PRIMITIVES["convert"].infer(ArrayType((7,), dtypes.complex64), dtype=dtypes.float32, weak=False)


def factor_faults(op):
    """What is wrong with the factor rule of `op`, if anything."""
    operands, results = [atom.type for atom in op.inputs], [var.type for var in op.outputs]
    factors = op.primitive.factors(*operands, **op.params)
    if (len(factors.operands), len(factors.results)) != (len(operands), len(results)):
        return "it has the wrong number of arrays"
    sizes = {}
    for labels, type in zip([*factors.operands, *factors.results], operands + results):
        named = [label for label in labels if label is not None]
        if len(labels) != type.ndim or (len(set(named)) != len(named) and op.primitive.name != "reshape"):
            return f"{labels} does not label each axis of {type} once"
        for label in named:
            size = math.prod(n for other, n in zip(labels, type.shape) if other == label)
            if sizes.setdefault(label, size) != size:
                return f"{label} has two sizes"
    if set(factors.summed) & {label for labels in factors.results for label in labels}:
        return "a summed label is in a result"
    return None


def library(x):
    square, linalg = x[:, :4], mnp.linalg
    dense = [f(square) for f in (linalg.cholesky, linalg.eigh, linalg.eig, linalg.inv, lax.linalg.hessenberg)]
    wide = [f(x) for f in (linalg.qr, linalg.svd, lax.linalg.lu, mnp.fft.rfft, mnp.fft.fft2, lax.lgamma, mnp.sort)]
    others = [lax.linalg.triangular_solve(square, x, left_side=True), murni.pure_callback(np.sin, x, x)]
    others += [mnp.median(mnp.tile(x, 50), 1), lax.top_k(x, 2), lax.sort((x, x))]
    others += [argselect(x.astype("uint32"), x[:, :2].astype("int32"))]
    return dense, wide, others, x[x.argmax(), 1], lax.optimization_barrier((x, square))


@functools.cache
def operations():
    graphs = [traced(program, *program.arguments()) for program in map(Program, range(250))]
    graphs += [traced(library, normal(4, 6)), traced(murni.vmap(library), normal(3, 4, 6))]
    return [op for graph in graphs for op in all_ops(graph)]


def test_factor_rules_agree_with_shapes():
    faults = {op.primitive.name: (fault, op.params) for op in operations() if (fault := factor_faults(op))}
    assert faults == {}


def test_the_examples_reach_every_primitive_that_the_compiler_lowers_by_name():
    named = {*index_maps._RULES, *(name[7:] for name in dir(bufferize._Block) if name.startswith("_lower_"))}
    assert named - {op.primitive.name for op in operations()} <= INTERNAL | {"bounded_scan"}
