"""`jax.core`: which transformation is in progress, and interpreters that a library defines."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from murni.compat._jaxprs import equations, interpret
from murni.core import tracing
from murni.core.array import Array, Concrete
from murni.core.graph import Op, Var
from murni.core.primitive import Effect, Primitive, context
from murni.core.staging import StagingTrace
from murni.core.tracing import EAGER, Params, infer, under
from murni.transforms.autodiff.partial import PartialTrace
from murni.transforms.batching.interpreter import BatchTrace
from murni.transforms.diagnostics.nans.watching import is_transforming
from murni.transforms.guards.closures import in_progress

__all__ = [
    "Trace", "TraceTag", "ensure_compile_time_eval", "eval_context", "find_top_trace", "get_opaque_trace_state",
    "set_current_trace", "take_current_trace", "trace_state_clean", "unsafe_am_i_under_a_jit_DO_NOT_USE",
    "unsafe_am_i_under_a_vmap_DO_NOT_USE",
]  # fmt: skip

set_current_trace = under


def find_top_trace(_: Any) -> tracing.Trace:
    return context.trace


def trace_state_clean() -> bool:
    return not is_transforming()


def unsafe_am_i_under_a_jit_DO_NOT_USE() -> bool:
    return any(isinstance(trace, StagingTrace) and not isinstance(trace, PartialTrace) for trace in in_progress())


def unsafe_am_i_under_a_vmap_DO_NOT_USE() -> bool:
    return any(isinstance(trace, BatchTrace) for trace in in_progress())


class OpaqueTraceState:
    """Equal to another only if the same transformation was the innermost when each was made."""

    def __init__(self) -> None:
        self._trace = weakref.ref(context.trace if is_transforming() else EAGER)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpaqueTraceState) and self._trace == other._trace

    def __hash__(self) -> int:
        return id(self._trace)


def get_opaque_trace_state(convention: Any = None) -> OpaqueTraceState:
    return OpaqueTraceState()


def eval_context() -> under:
    return under(EAGER)


@contextlib.contextmanager
def take_current_trace() -> Iterator[tracing.Trace]:
    trace = context.trace
    with under(EAGER):
        yield trace


class TraceTag:
    """Tells the tracers of one use of an interpreter from those of another."""


class Trace(tracing.Trace):
    """The base of a library's interpreter. Its `process_primitive` sees each operation as JAX's primitives."""

    def process_primitive(self, primitive: Any, tracers: Sequence[Any], params: Params) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no process_primitive. Define it.")

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        types = infer(primitive, [x.type for x in operands], params)
        inputs, outputs = [Var(x.type) for x in operands], [*map(Var, types if primitive.multiple else [types])]
        eqns = list(equations(Op(primitive, inputs, params, outputs, None)))
        with under(EAGER):
            results = interpret(eqns, dict(zip(inputs, operands)), outputs, self.process_primitive)
        return results if primitive.multiple else results[0]

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        return call.function(*operands)


class _CompileTimeTrace(tracing.Trace):
    """Computes at once whatever needs no traced value."""

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        at_once = all(isinstance(x, Concrete) for x in operands) and Effect.COLLECTIVE not in primitive.effects
        with under(EAGER if at_once else self.parent):
            return context.trace.process(primitive, operands, params)

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        if all(isinstance(x, Concrete) for x in operands):
            return call.function(*operands)
        with under(self.parent):
            return self.parent.process_custom(call, operands)


@contextlib.contextmanager
def ensure_compile_time_eval() -> Iterator[None]:
    with contextlib.nullcontext() if context.trace is EAGER else _CompileTimeTrace():
        yield
