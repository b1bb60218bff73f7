"""StableHLO as text, in MLIR's generic syntax, which every version of its parser reads."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from murni.core import dtypes
from murni.core.array import NumpyArray
from murni.core.dtypes import DType
from murni.core.primitive import Primitive
from murni.core.source import Source, replay
from murni.core.types import ArrayType


class Value:
    """A result of the StableHLO `operation` on `inputs`, or else an argument.

    If it is all that a primitive gives, `primitive`, `operands` and `params` say how that was applied.
    """

    def __init__(self, number: int, type: ArrayType, operation: str = "", inputs: Sequence["Value"] = ()) -> None:
        self.number, self.name, self.operation, self.inputs = number, f"%{number}", operation, inputs
        self.type, self.shape, self.dtype, self.ndim = type.strong, type.shape, type.dtype, type.ndim
        self.primitive: Primitive | None = None
        self.operands: Sequence[Value] = ()
        self.params: dict[str, Any] = {}
        self.is_zero = False  # Whether it is a constant with no bit set.


class Region(NamedTuple):
    arguments: Sequence[Value]
    lines: list[str]
    uses: set[str]  # Among them, the names that it takes from around it.
    has_effect: bool


class _Statement(NamedTuple):
    lines: list[str]
    defines: Sequence[str]
    uses: set[str]
    has_effect: bool


def _element(dtype: DType) -> str:
    kind, bits = dtypes.kind(dtype), 8 * dtype.itemsize
    if kind == "c":
        return f"complex<f{bits // 2}>"
    return "bf16" if dtype == dtypes.bfloat16 else {"b": "i1", "i": f"i{bits}", "f": f"f{bits}"}.get(kind, f"ui{bits}")


@functools.lru_cache(maxsize=4096)
def tensor(type: ArrayType) -> str:
    """A random key is written as its 64 bits."""
    return f"tensor<{''.join(f'{size}x' for size in type.shape)}{_element(type.dtype)}>"


def tensors(types: Iterable[ArrayType]) -> str:
    return ", ".join(map(tensor, types))


def integers(values: Iterable[int]) -> str:
    listed = ", ".join(str(int(value)) for value in values)
    return f"array<i64: {listed}>" if listed else "array<i64>"


def integer(value: int) -> str:
    return f"{int(value)} : i64"


def pairs(rows: Sequence[Sequence[int]], width: int = 2) -> str:
    """A matrix of integers."""
    return f"dense<{[[*map(int, row)] for row in rows] or ''}> : tensor<{len(rows)}x{width}xi64>"


def numbers(kind: str, **fields: Any) -> str:
    """The attribute that says which axes of an operation's operands play which part."""
    listed = {name: value if isinstance(value, int) else [*map(int, value)] for name, value in fields.items()}
    return f"#stablehlo.{kind}<{', '.join(f'{name} = {value}' for name, value in listed.items() if value != [])}>"


def _literal(data: NumpyArray) -> str:
    if data.dtype == dtypes.bool_:
        return str(data.tolist()).lower()
    if data.size == 1 and dtypes.is_integer(data.dtype):
        return str(data.item())
    if data.size == 1 and dtypes.kind(data.dtype) == "f" and np.isfinite(data.astype(np.float64)).all():
        return np.format_float_scientific(data.astype(dtypes.computed_in(data.dtype)).flat[0], trim="0")
    return f'"0x{data.tobytes().hex().upper()}"'


class Writer:
    """Writes operations into the innermost open region. Those whose results nothing uses are left out."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._statements: list[_Statement] = []
        self.sources: dict[Source, int] = {}  # The user's lines so far, numbered.

    def several(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[ArrayType],
        regions: Sequence[Region] = (),
        has_effect: bool = False,
        **attributes: str,
    ) -> list[Value]:
        """An operation of StableHLO with any number of results."""
        results = [Value(next(self._numbers), type, name, operands) for type in types]
        names = [operand.name for operand in operands]
        defined = [result.name for result in results]
        lines = [f'{", ".join(defined) + " = " if defined else ""}"stablehlo.{name}"({", ".join(names)})']
        if regions:
            lines[-1] += " ("
            for position, region in enumerate(regions):
                lines[-1] += ", {" if position else "{"
                lines += [*_indented(region), "}"]
            lines[-1] += ")"
        if attributes:
            lines[-1] += f" {{{', '.join(f'{key} = {text}' for key, text in attributes.items())}}}"
        produced = tensor(results[0].type) if len(results) == 1 else f"({tensors(types)})"
        lines[-1] += f" : ({tensors(operand.type for operand in operands)}) -> {produced}"
        if replay.source is not None:
            lines[-1] += f" loc(#line{self.sources.setdefault(replay.source, len(self.sources))})"
        uses = set(names).union(*(region.uses for region in regions))
        has_effect = has_effect or any(region.has_effect for region in regions)
        self._statements.append(_Statement(lines, defined, uses, has_effect))
        return results

    def op(self, name: str, operands: Sequence[Value], type: ArrayType, *regions: Region, **attributes: str) -> Value:
        return self.several(name, operands, [type], regions, False, **attributes)[0]

    def region(
        self, types: Sequence[ArrayType], body: Callable[..., Sequence[Value]], end: str = "stablehlo.return"
    ) -> Region:
        """What `body` writes, given arguments of these types. It may use the values around it."""
        outer, self._statements = self._statements, []
        arguments = [Value(next(self._numbers), type) for type in types]
        results = body(*arguments)
        statements, self._statements = self._statements, outer
        live, kept = {result.name for result in results}, []
        for statement in reversed(statements):
            if statement.has_effect or not live.isdisjoint(statement.defines):
                kept.append(statement)
                live |= statement.uses
        lines = [line for statement in reversed(kept) for line in statement.lines]
        lines.append(f'"{end}"({", ".join(r.name for r in results)}) : ({tensors(r.type for r in results)}) -> ()')
        return Region(arguments, lines, live, any(statement.has_effect for statement in kept))

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        data = np.asarray(data, dtype)
        type = ArrayType(data.shape, data.dtype)
        if not data.size:
            return self.zeros(type)
        result = self.op("constant", [], type, value=f"dense<{_literal(data)}> : {tensor(type)}")
        result.is_zero = not any(data.tobytes())
        return result

    def zeros(self, type: ArrayType) -> Value:
        return self.broadcast(self.constant(np.zeros((), type.dtype)), type.shape)

    def broadcast(self, x: Value, shape: Sequence[int], axes: Iterable[int] | None = None) -> Value:
        """By default, the last axes line up."""
        if x.shape == tuple(shape):
            return x
        axes = range(len(shape) - x.ndim, len(shape)) if axes is None else axes
        return self.op("broadcast_in_dim", [x], x.type.with_shape(shape), broadcast_dimensions=integers(axes))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.op("reshape", [x], x.type.with_shape(shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == list(range(x.ndim)):
            return x
        return self.op("transpose", [x], x.type.with_shape(x.shape[a] for a in order), permutation=integers(order))

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.op("convert", [x], x.type.with_dtype(dtype))

    def barrier(self, x: Value) -> Value:
        """`x`, stored whole before anything uses it."""
        return self.op("optimization_barrier", [x], x.type)


def _indented(region: Region) -> Iterator[str]:
    if region.arguments:
        yield f"^bb0({', '.join(f'{x.name}: {tensor(x.type)}' for x in region.arguments)}):"
    for line in region.lines:
        yield "  " + line


def _quoted(text: str) -> str:
    plain = frozenset(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:02X}" for byte in os.fsencode(text)) + '"'


def module(
    main: Region, sources: Iterable[Source], results: Sequence[ArrayType], donated: Sequence[bool], replicas: int
) -> str:
    """A whole program, of which each of `replicas` devices runs one copy."""
    flags = itertools.chain(donated, itertools.repeat(False))
    arguments = [f"{x.name}: {tensor(x.type)}" + " {jax.buffer_donor = true}" * next(flags) for x in main.arguments]
    lines = [
        f"module @murni {f'attributes {{mhlo.num_replicas = {replicas} : i32}} ' * (replicas > 1)}{{",
        f"  func.func public @main({', '.join(arguments)}) -> ({tensors(results)}) {{",
        *("    " + line for line in main.lines),
        "  }",
        "}",
        *(f"#line{number} = loc({_quoted(file)}:{line or 0}:0)" for number, (file, line) in enumerate(sources)),
    ]
    return "\n".join(lines) + "\n"
