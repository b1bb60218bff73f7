"""Keeping a pattern of entries known while a function is traced, so that results can have their exact `nse`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from murni.core import settings
from murni.core.array import Array, Concrete
from murni.core.graph import effects_of
from murni.core.primitive import Primitive, context
from murni.core.sizes import surely
from murni.core.sizes.substitution import symbols_of
from murni.core.staging import is_suspect
from murni.core.tracing import EAGER, Params, Trace, concrete_value, under
from murni.lax._common import require
from murni.primitives.effects import fail_where
from murni.sparse._arrays import JAXSparse, is_sparse
from murni.transforms.arguments import F


class _Folding(Trace):
    """Computes at once whatever has concrete operands, however large."""

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        watched = settings.current().nans or settings.current().checks  # Those must see what they would report.
        known = all(isinstance(x, Concrete) for x in operands) and not effects_of(primitive, params)
        if known and not (watched and primitive.multiple) and not symbols_of(*params.values()):
            with under(EAGER):
                folded = EAGER.process(primitive, operands, params)
            if not (watched and is_suspect(primitive, operands, folded)):
                return folded
        with under(self.parent):
            return self.parent.process(primitive, operands, params)

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        with under(self.parent):
            return self.parent.process_custom(call, operands)


def folding(patterns: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """A block in which what follows from `patterns` stays concrete, if they all are."""
    wanted = context.trace is not EAGER and all(isinstance(x, Concrete) for x in patterns)
    return _Folding() if wanted else contextlib.nullcontext()


def patterns_of(values: Iterable[Any]) -> list[Array]:
    return [leaf for value in values if is_sparse(value) for leaf in value.tree_flatten()[0][1:]]


def takes(cls: type[JAXSparse]) -> Callable[[F], F]:
    """For a public function whose first argument is of the format `cls`."""

    def decorate(function: F) -> F:
        first = function.__code__.co_varnames[0]

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.get(first)
            require(
                isinstance(given, cls),
                f"{function.__name__} takes a {cls.__name__}, not a {type(given).__name__}. "
                "Convert it with fromdense, from_scipy_sparse, to_bcoo or from_bcoo.",
            )
            with folding(patterns_of([*args, *kwargs.values()])):
                return function(*args, **kwargs)

        return checked  # type: ignore[return-value]

    return decorate


def capacity(counts: Array, nse: int | None, bound: int, may_drop: bool = False) -> int:
    """Room for `counts` entries: `nse` if it is given, else the largest count if that is known, else `bound`.

    Too small an `nse` is an error, unless entries `may_drop` and JAX's rules hold.
    """
    if nse is None:
        known = concrete_value(counts)
        return bound if known is None else int(known.max(initial=0))
    require(nse >= 0, f"nse must be zero or more, not {nse}.", ValueError)
    if not surely(bound, nse) and (settings.current().strict or not may_drop):
        fail_where(counts > nse, ValueError, f"There are {{}} entries to store, but nse is {nse}. Raise nse.", counts)
    return nse
