"""The record that holds everything a primitive operation means."""

import enum
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from murni.core.types import ArrayType

Rule = Callable[..., Any]


class Effect(enum.Flag):
    """What an operation does besides computing its results. Loops and calls inherit the effects inside them."""

    NONE = 0
    IO = enum.auto()  # Prints and callbacks.
    CHECK = enum.auto()  # May raise.
    COLLECTIVE = enum.auto()  # Refers to a named axis, so an enclosing `vmap` must see it.
    PLACES = enum.auto()  # Lays a value out over a mesh, so the program must be partitioned.
    LENGTH = enum.auto()  # Defines a size that depends on data.
    ORDERED = IO | CHECK | LENGTH  # Kept in program order, and never pruned, shared, hoisted or recomputed.


class Linear(NamedTuple):
    """In a transpose rule, stands for an operand in which the operation is linear."""

    type: ArrayType


Dimensions = Sequence[Hashable]


class Factors(NamedTuple):
    """An einsum-like signature: a product is `Factors(["ik", "kj"], ["ij"], summed="k")`.

    Each dimension has a label, or None where the operation needs all of it at once. Dimensions that a reshape merges
    share one. A label in `summed` is reduced by addition.
    """

    operands: Sequence[Sequence[Any]]
    results: Sequence[Sequence[Any]]
    summed: Dimensions = ()


class Context(threading.local):
    trace: Any  # The innermost transformation in progress on this thread; `tracing` sets the default.


context = Context()
registry: dict[str, "Primitive"] = {}


@dataclass(eq=False, repr=False)
class Primitive:
    """One operation of the graph IR. Every rule also receives the operation's parameters, as keywords.

    With `multiple`, results, tangents and cotangents are lists.
    """

    name: str
    # (*operand types) -> result type. Raises for operands that do not fit.
    infer: Rule
    # (*NumPy operands) -> NumPy result.
    evaluate: Rule
    # (primals, tangents) -> (result, tangent). A tangent of None is zero.
    jvp: Rule | None = None
    # (cotangent, *operands) -> one cotangent or None for each operand. Linear operands arrive as `Linear`.
    transpose: Rule | None = None
    # (operands, batched) -> result. Operands flagged in `batched`, and the result, have the batch as their first
    # axis. With `multiple` it returns (results, flags).
    batch: Rule | None = None
    # (*operand types) -> Factors.
    factors: Rule | None = None
    # (Cotangent, *operands) -> Cotangents: `transpose` for a masked cotangent. Without it the mask stops here.
    masked_transpose: Rule | None = None
    # Whether `masked_transpose` takes a plain cotangent too, since the operation leaves elements unused.
    starts_masks: bool = False
    # (stage, operands, unknown) -> results: splits an operation that holds graphs into a known and a staged part.
    partial: Rule | None = None
    # (active, *operands) -> results: the operation with its effects confined to where `active` is true.
    predicate: Rule | None = None
    # (*operands) -> result, or NotImplemented: the same meaning in other primitives, for the compiler.
    expand: Rule | None = None
    # (in_loop, *operands): the same for one that is `on_host` and `multiple`, in a form that suits only one CPU.
    expand_on_cpu: Rule | None = None
    multiple: bool = False
    effects: Effect = Effect.NONE
    # Compiled code runs this operation by calling `evaluate`, unless `expand` replaces it.
    on_host: bool = False
    # `evaluate` neither changes nor keeps its operands, so compiled code lends it their memory, not copies.
    borrows: bool = False
    # `evaluate` only runs `expand`, one operation at a time.
    is_composite: bool = False
    # It reads its operands' bits, or runs the user's code, so it cannot be repeated on wider ones. See `digits`.
    has_fixed_width: bool = False

    def __post_init__(self) -> None:
        registry[self.name] = self
        self.may_widen = self.multiple or self.name == "widen"
        self.may_place = self.multiple or Effect.PLACES in self.effects  # Spares most operations a slower look.

    def define(self, **rules: Rule) -> None:
        """The hook through which transformations supply the rules of primitives that hold graphs."""
        for name, rule in rules.items():
            setattr(self, name, rule)

    def bind(self, *operands: Any, **params: Any) -> Any:
        """Apply this primitive to Arrays under whichever transformations are in progress."""
        return context.trace.process(self, operands, params)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_name, (self.name,)


def _by_name(name: str) -> Primitive:
    return registry[name]
