"""`checkpoint`: trading memory for computation in reverse mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from murni.core.skeleton import FlatFunction, split
from murni.core.staging import stage
from murni.primitives.control import checkpoint_p
from murni.transforms.arguments import Function, Selection, argument_paths, like
from murni.transforms.diagnostics import key_reuse
from murni.transforms.traces import Request, Traces, trace_with_guards


def checkpoint(
    fun: Function | None = None,
    *,
    prevent_cse: bool = True,
    policy: Callable[..., bool] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Function:
    """`fun`, but reverse mode keeps only its arguments, and computes everything inside it again.

    `policy(primitive, *operand_types, **params)` may return True for operations whose results are to be kept.
    `prevent_cse=False` only permits sharing with the first computation, and Murni never takes that liberty.
    """
    if fun is None:
        options: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(checkpoint, prevent_cse=prevent_cse, policy=policy, **options)
    return recomputing(fun, Selection(fun, static_argnums, static_argnames), policy, None)


def recomputing(fun: Function, static: Selection, policy: Any, traces: Traces | None) -> Function:
    """With `traces`, a call with a known signature does not trace `fun` again."""

    @like(fun)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        arrays, arguments = split(static.hide(args, kwargs))
        types = tuple(x.type for x in arrays)
        if traces is None or not _is_hashable(arguments):
            flat = FlatFunction(static.call(fun), arguments)
            body, captured = stage(flat, types, "checkpoint", lambda: argument_paths(fun, arguments))
            results = flat.out
        else:
            trace = traces.find(
                Request(fun, static, "checkpoint", arguments, types), lambda own, _: trace_with_guards(own)
            )
            body, captured, results = trace.graph, trace.leading(), trace.results
        key_reuse.note_call(body, [*captured, *arrays])
        return results.fill(checkpoint_p.bind(*captured, *arrays, body=body, policy=policy, recomputing=False))

    return recomputed


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
