"""Transformations as a stack of interpreters. Every primitive goes to the innermost, which passes work outward."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from murni.core import digits, errors, placed, settings
from murni.core.array import Array, Concrete, importing
from murni.core.primitive import Context, Primitive, context
from murni.core.source import Source, at, user_source
from murni.core.types import ArrayType

Params = dict[str, Any]

_SYMBOLIC_SIZES = (
    " Symbolic sizes are equal only if they are the same expression: give equal axes one name in shapes=, "
    "write a multiple there as in '4*n', select with one mask or say with b.reshape(a.shape) that two "
    "select equally many, and take a block of fixed size at a traced start with lax.dynamic_slice."
)


class Trace:
    """One transformation in progress. It is the innermost for the length of a `with` block."""

    name = "a transformation"

    def __init__(self) -> None:
        self.parent: Trace = context.trace
        self.finished = False

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        raise NotImplementedError

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        """Apply a function that has its own derivative rule."""
        return call.stage(operands)

    def owns(self, value: Any) -> bool:
        return isinstance(value, Tracer) and value.owner is self

    def __enter__(self) -> Self:
        context.trace = self
        return self

    def __exit__(self, *_: object) -> None:
        context.trace = self.parent
        self.finished = True


class under:
    """Makes `trace` the innermost for a block, so that a rule's own operations go to it."""

    __slots__ = ("before", "trace")

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __enter__(self) -> None:
        self.before, context.trace = context.trace, self.trace

    def __exit__(self, *_: object) -> None:
        context.trace = self.before


class Tracer(Array):
    """An array as one transformation sees it."""

    __slots__ = ("owner",)
    owner: Trace

    def known_value(self) -> Array | None:
        """The value underneath, if Python may look at it."""
        return None

    def origin(self) -> str:
        """A line for an error message that says where this value came from."""
        return ""

    def _refuse(self, error: type[Exception], use: str, remedy: str) -> NoReturn:
        if self.owner.finished:
            raise leaked(self)
        raise error(
            f"A {self.type} value that {self.owner.name} is tracing was used {use}, but it has no single value yet. "
            f"{remedy}{self.origin()}{at(user_source())}"
        )

    def _known(self, error: type[Exception], use: str, remedy: str) -> Any:
        value = self.known_value()
        return self._refuse(error, use, remedy) if value is None else value

    def __bool__(self) -> bool:
        remedy = "Use murni.numpy.where, lax.cond or lax.while_loop, or make the argument static."
        return bool(self._known(errors.TracerBoolConversionError, "as a Python condition", remedy))

    def __index__(self) -> int:
        remedy = "Sizes and Python indices must be static: compute them from shapes, or make the argument static."
        return self._known(errors.TracerIntegerConversionError, "as a Python integer", remedy).__index__()

    def __int__(self) -> int:
        return int(self._known(errors.ConcretizationTypeError, "in int()", "Use .astype(int) instead."))

    # These would drop a derivative without a word, so they refuse even where the value is known.
    def __float__(self) -> float:
        self._refuse(errors.ConcretizationTypeError, "in float()", "Use .astype(float), or murni.numpy's functions.")

    def __complex__(self) -> complex:
        self._refuse(errors.ConcretizationTypeError, "in complex()", "Use .astype(complex) instead.")

    def item(self, *index: int) -> Any:
        self._refuse(errors.ConcretizationTypeError, "in .item()", "Return it, and read it outside.")

    def tolist(self) -> Any:
        self._refuse(errors.ConcretizationTypeError, "in .tolist()", "Return it, and read it outside.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        remedy = "Use murni.numpy in place of NumPy; to index a NumPy array, wrap it in murni.numpy.asarray."
        self._refuse(errors.TracerArrayConversionError, "as a NumPy array", remedy)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Traced<{self.type}>"


def leaked(tracer: Tracer) -> errors.UnexpectedTracerError:
    if not tracer.owner.finished:
        return errors.UnexpectedTracerError(
            f"A function with a custom derivative, or another thread, closes over a {tracer.type} value that "
            f"{tracer.owner.name} is tracing. Pass that value as an argument.{at(user_source())}"
        )
    return errors.UnexpectedTracerError(
        f"A {tracer.type} value escaped from {tracer.owner.name} and was used outside it. Return the value from "
        f"the function instead of storing it in a global, a list or an attribute.{tracer.origin()}{at(user_source())}"
    )


def concrete_value(value: Any) -> Any:
    """The NumPy data behind an Array if Python may look at it now, else None."""
    while isinstance(value, Tracer):
        value = value.known_value()
    return value.buffer if isinstance(value, Concrete) else None


def infer(primitive: Primitive, types: Sequence[ArrayType], params: Params, source: Source | None = None) -> Any:
    """The result type of an operation; a complaint gains the primitive's name and the user's line."""
    try:
        return primitive.infer(*types, **params)
    except (TypeError, ValueError, IndexError) as error:
        place = at(source or user_source())
        is_mismatch = type(error) in (TypeError, ValueError) and any(own.is_symbolic for own in types)
        error.args = (f"{primitive.name}: {str(error).removesuffix(place)}{_SYMBOLIC_SIZES * is_mismatch}{place}",)
        raise


class EagerTrace(Trace):
    """The outermost interpreter: it computes at once, with NumPy."""

    # The hook for an operation that is, or holds, a `widen`: its results, or None if it needs nothing special.
    widened: "staticmethod[[Primitive, Sequence[Any], Params], Any]"
    # The same for an operation whose result or last operand has a small type.
    on_small_types: "staticmethod[[Primitive, Sequence[Any], Params], Any]"

    def __init__(self) -> None:
        self.parent, self.finished = self, False

    @np.errstate(all="ignore")
    def process(self, primitive: Primitive, operands: Sequence[Any], params: Params) -> Any:
        try:
            buffers = [operand.at_hand for operand in operands]
        except AttributeError:
            stray = next((operand for operand in operands if not isinstance(operand, Concrete)), self)
            if stray is self:
                buffers = None
            elif isinstance(stray, Tracer):
                raise leaked(stray) from None
            else:
                raise TypeError(f"{primitive.name}: expected Arrays, but got {type(stray).__name__}.") from None
        if primitive.may_widen and (results := self.widened(primitive, operands, params)) is not None:
            return results
        if buffers is None or (primitive.may_place and placed.Hooks.claims(primitive, params)):
            return placed.Hooks.apply(primitive, operands, params)
        types = [operand.type for operand in operands]
        result_type = infer(primitive, types, params)
        is_small = not primitive.multiple and (result_type.is_small or (types and types[-1].is_small))
        if is_small and (results := self.on_small_types(primitive, operands, params)) is not None:
            return results
        result = primitive.evaluate(*buffers, **params)
        if primitive.multiple:
            return [_wrap(primitive, *pair) for pair in zip(result, result_type, strict=True)]
        array = _wrap(primitive, result, result_type)
        if result_type.weak or importing.rounded:
            digits.follow(primitive, operands, params, array)
        return array

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        return call.function(*operands)


def _wrap(primitive: Primitive, result: Any, type: ArrayType) -> Concrete:
    buffer = np.asarray(result, type.dtype)
    if buffer.shape != type.shape:  # Compiled code trusts an Array's type, so a false one must never exist.
        raise errors.VerificationError(f"{primitive.name} computed shape {buffer.shape}, but its type is {type}.")
    return Concrete(buffer, type)


EAGER = Context.trace = EagerTrace()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """For the compiler's own tracing, which neither a transformation in progress nor `disable_jit` may affect."""
    with under(EAGER), settings.using(disable_jit=False):
        yield
