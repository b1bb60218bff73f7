"""Transposition: running a linear graph backward, from its outputs' cotangents to its inputs'."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

from murni.core import dtypes
from murni.core.array import Array
from murni.core.graph import Atom, Graph, Op, Var, variables
from murni.core.lists import Flags, cut, drop, keep, merge
from murni.core.primitive import Linear
from murni.core.source import at, replay
from murni.core.staging import graph_of
from murni.core.types import ArrayType
from murni.primitives.arithmetic import add, div, mul, neg, sub
from murni.primitives.cotangents import Cotangent, Mask
from murni.primitives.elementwise import convert, or_, select_p
from murni.primitives.shapes import full, zeros
from murni.transforms.autodiff.nan_marks import Backward

Cotangents = Sequence[Cotangent | None]
_KEEPING_WIDE = (add, sub, neg, mul, div, select_p)  # All that the state of a gated cell passes through.


def plain(values: Iterable[Array | None]) -> list[Cotangent | None]:
    return [None if value is None else Cotangent(value) for value in values]


def values_of(cotangents: Cotangents) -> list[Array | None]:
    return [None if cotangent is None else cotangent.value for cotangent in cotangents]


def pull_back(
    graph: Graph, arguments: Sequence[Array | Linear], cotangents: Cotangents, wide: bool = False
) -> list[Cotangent | None]:
    """The cotangent of each argument that is `Linear`. Operations that need no such argument run forward first.

    A cotangent of a half type is summed in float32. It may arrive so, and with `wide` it may leave so.
    """
    known: dict[Var, Array] = {var: x for var, x in zip(graph.inputs, arguments) if not isinstance(x, Linear)}
    sums: dict[Var, Cotangent] = {}
    added_to: set[Var] = set()
    declined: set[Var] = set()  # Operands of `custom_vjp` rules that have run, which may have given them None.

    def read(atom: Atom) -> Any:
        return atom if not isinstance(atom, Var) else known[atom] if atom in known else Linear(atom.type)

    def accumulate(atom: Atom, cotangent: Cotangent | None) -> None:
        if cotangent is not None and isinstance(atom, Var) and atom not in known:
            if atom in sums:  # Two terms round once either way, so only a third needs the wider type.
                cotangent = summed(sums[atom], cotangent, atom in added_to)
                added_to.add(atom)
            sums[atom] = cotangent

    outer, linear_ops = replay.source, []
    try:
        for op in graph.ops:
            if any(isinstance(atom, Var) and atom not in known for atom in op.inputs):
                linear_ops.append(op)
            else:
                replay.source = op.source
                known.update(zip(op.outputs, op.apply([read(atom) for atom in op.inputs])))
        for atom, cotangent in zip(graph.outputs, cotangents, strict=True):
            accumulate(atom, cotangent)
        for op in reversed(linear_ops):
            incoming = [sums.pop(var, None) for var in op.outputs]
            if op.primitive.name == "pullback":
                # JAX calls the rule before one that gave None, and flax updates the scales of its fp8 layers there.
                if not any(incoming) and not declined.isdisjoint(op.outputs):
                    incoming = [Cotangent(zeros(var.type)) for var in op.outputs]
                declined.update(variables(op.inputs) if any(incoming) else ())
            if any(incoming):
                replay.source = op.source and Backward(*op.source)
                operands = [read(atom) for atom in op.inputs]
                if op.primitive not in _KEEPING_WIDE:
                    incoming = [*map(in_dtype_of, incoming, op.outputs)]
                elif incoming[0].value.dtype != op.output.type.dtype:  # type: ignore[union-attr]
                    operands = [x if isinstance(x, Linear) else for_summing(x) for x in operands]
                for atom, cotangent in zip(op.inputs, _transpose(op, incoming, operands)):
                    accumulate(atom, cotangent)
    finally:
        replay.source = outer
    return [sums.get(var) if wide else in_dtype_of(sums.get(var), var) for var in graph.inputs]


def in_dtype_of(cotangent: Cotangent | None, var: Var) -> Cotangent | None:
    if cotangent is None or cotangent.value.type.dtype is var.type.dtype or var.type.dtype not in dtypes.NARROW_FLOATS:
        return cotangent
    return Cotangent(convert(cotangent.value, var.type.dtype, var.type.weak), cotangent.mask)


def summing_type(type: ArrayType) -> ArrayType:
    return type.with_dtype(dtypes.computed_in(type.dtype), type.weak)


def for_summing(x: Array) -> Array:
    return convert(x, dtypes.computed_in(x.dtype), x.type.weak)


def summed(first: Cotangent, second: Cotangent, widens: bool) -> Cotangent:
    mask = (
        first.mask and second.mask and (first.mask if first.mask is second.mask else Mask(or_, first.mask, second.mask))
    )
    terms = first.value, second.value
    return Cotangent(add(*map(for_summing, terms)) if widens or terms[0].dtype != terms[1].dtype else add(*terms), mask)


def _transpose(op: Op, incoming: list[Any], operands: list[Any]) -> Cotangents:
    primitive = op.primitive
    if primitive.multiple and primitive.masked_transpose:
        return primitive.masked_transpose(incoming, *operands, **op.params)
    if primitive.masked_transpose and (incoming[0].mask or primitive.starts_masks or op.params.get("masks")):
        return primitive.masked_transpose(incoming[0], *operands, **op.params)
    if primitive.transpose is None:
        raise TypeError(f"{primitive.name} is not linear, so it has no transpose. Use vjp instead.{at(op.source)}")
    values = values_of(incoming)
    return plain(primitive.transpose(values if primitive.multiple else values[0], *operands, **op.params))


class Form(enum.IntEnum):
    """How a cotangent crosses the boundary of a graph. The number counts its arrays."""

    ZERO = 0
    PLAIN = 1
    MASKED = 2


def forms_of(cotangents: Cotangents) -> tuple[Form, ...]:
    return tuple(Form.ZERO if c is None else Form.MASKED if c.mask else Form.PLAIN for c in cotangents)


def packed_types(types: Sequence[ArrayType], forms: Sequence[Form]) -> list[ArrayType]:
    return [part for type, form in zip(types, forms) for part in (type, type.with_dtype(dtypes.bool_))[:form]]


def pack(cotangents: Cotangents, types: Sequence[ArrayType], forms: Sequence[Form]) -> list[Array]:
    """Cotangents as a flat list of arrays, in `forms`."""
    arrays: list[Array] = []
    for cotangent, type, form in zip(cotangents, types, forms, strict=True):
        if cotangent is None:
            arrays += map(zeros, packed_types([type], [form]))
        else:
            arrays.append(cotangent.value)
            if form is Form.MASKED:
                arrays.append(cotangent.mask.force() if cotangent.mask else full(type.shape, True, dtypes.bool_))
    return arrays


def unpack(arrays: Sequence[Array], forms: Sequence[Form]) -> list[Cotangent | None]:
    parts = cut(arrays, *forms)[:-1]
    return [Cotangent(part[0], *map(Mask.of, part[1:])) if part else None for part in parts]


def transposed_graph(
    graph: Graph, linear: Flags, forms: tuple[Form, ...], forced: tuple[Form, ...] | None = None
) -> tuple[Graph, tuple[Form, ...]]:
    """A graph from the other inputs and the packed cotangents to the packed cotangents of the `linear` inputs.

    Also gives the forms of those, which are `forced` if that is given.
    """

    def make() -> tuple[Graph, tuple[Form, ...]]:
        result_forms: list[Form] = []
        linear_types = keep(graph.input_types, linear)

        def function(*arguments: Array) -> list[Array]:
            known, packed = cut(arguments, list(linear).count(False))
            operands = merge(linear, map(Linear, linear_types), known)  # type: ignore[misc]
            results = keep(pull_back(graph, operands, unpack(packed, forms)), linear)  # type: ignore[arg-type]
            result_forms.extend(forced or forms_of(results))
            return pack(results, linear_types, result_forms)

        result = graph_of(function, drop(graph.input_types, linear) + packed_types(graph.output_types, forms))
        return result, tuple(result_forms)

    return graph.derived(("transpose", tuple(linear), forms, forced), make)


def linear_flags(operands: Sequence[Any]) -> list[bool]:
    return [isinstance(operand, Linear) for operand in operands]
