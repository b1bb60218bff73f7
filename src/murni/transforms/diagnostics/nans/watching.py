"""The outermost interpreter while NaNs are looked for. It raises when a call that the user made returns one."""

import bisect
import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from murni.core import settings, tree
from murni.core.array import Array, Concrete
from murni.core.graph import Op, Var
from murni.core.primitive import Context, Effect, Primitive, context
from murni.core.source import at, user_source
from murni.core.tracing import EAGER, Params, Trace, infer, under
from murni.primitives.elementwise import ne
from murni.primitives.reductions import reduce
from murni.transforms.autodiff.gradients import LinearMap
from murni.transforms.autodiff.nan_marks import ObservedNan
from murni.transforms.diagnostics.nans.births import NEVER, Births, Known, at_time, births_of, follow, is_floating
from murni.transforms.diagnostics.nans.timeline import Period
from murni.transforms.guards.ownership import module_of

_LAST_TIME = 2**62


class _Ledger(threading.local):
    """The arrays that hold a NaN which may yet be discarded, and the operations that made or passed them on."""

    def __init__(self) -> None:
        self.suspects: dict[int, tuple[Births, int]] = {}  # By the id of the array's data; with the earliest time.
        self.periods: list[Period] = []
        self.starts = [0]
        self.hook: Any = None  # The profile function that `_check_on_return` has set.

    def births(self, x: Array) -> Births | None:
        return self.suspects.get(id(_data(x)), (None,))[0]

    def note(self, period: Period, results: Sequence[Array], births: Known) -> None:
        self.periods.append(period)
        self.starts.append(self.starts[-1] + period.span)
        for x, found in zip(results, births):
            if found and (earliest := int(reduce(found.times, "min", range(x.ndim)))) != NEVER:
                self.suspects[id(_data(x))] = found, earliest
                weakref.finalize(_data(x), self.suspects.pop, id(_data(x)), None)
                if self.starts[-1] > _LAST_TIME or not _check_on_return():
                    raise self.error(earliest)

    def error(self, time: int) -> FloatingPointError:
        position = bisect.bisect_right(self.starts, time) - 1
        return FloatingPointError(self.periods[position].describe(time - self.starts[position]))


_ledger = _Ledger()


def _data(x: Array) -> Any:
    """What stays the same when a graph takes `x` as a constant."""
    return x._buffer if type(x) is Concrete else x


def _has_nan(x: Array) -> bool:
    return is_floating(x.type) and bool(reduce(ne(x, x), "or", range(x.ndim)))


def _awaited(results: Sequence[Array]) -> Sequence[Array]:
    """On an accelerator, a check that fails raises only when a result is waited for."""
    return [x.block_until_ready() for x in results]


class _Watch(Trace):
    name = "debug.nans"

    def __init__(self) -> None:
        self.parent, self.finished = EAGER, False

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if primitive.multiple:
            types = infer(primitive, [x.type for x in operands], params)
            op = Op(primitive, [Var(x.type) for x in operands], params, [*map(Var, types)], user_source())
            with under(EAGER):
                return list(self._run(op, operands))
        with under(EAGER):
            result = EAGER.process(primitive, operands, params)
            if _has_nan(result):
                op = Op(primitive, [Var(x.type) for x in operands], params, [Var(result.type)], user_source())
                clock, births = self._begin(operands)
                _ledger.note(Period(op), [result], births_of(op, clock, operands, births, [result]))
            return result

    def _begin(self, operands: Sequence[Array]) -> tuple[Array, Known]:
        if not _ledger.suspects:
            _ledger.periods, _ledger.starts = [], [0]
        return at_time(_ledger.starts[-1]), [_ledger.births(x) for x in operands]

    def _run(self, op: Op, operands: Sequence[Array]) -> Sequence[Array]:
        """What may run twice runs at full speed first, and is followed only if that gives a NaN."""
        if Effect.IO not in op.effects:
            with contextlib.suppress(ObservedNan):
                if not any(map(_has_nan, results := _awaited(op.apply(operands)))):
                    return results
        period, (clock, births) = Period(op), self._begin(operands)
        try:
            results, births = follow(period, clock, operands, births)
            _awaited(results)
        except ObservedNan as observed:
            _ledger.note(period, [], [])
            raise _ledger.error(int(str(observed))) from None
        _ledger.note(period, results, births)
        return results

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        return call.function(*operands)


WATCH = _Watch()


def _check_on_return() -> bool:
    """Look at the result of the outermost call of Murni on the stack, when that returns. Says whether it can.

    Until then, a `where` in the library or in a transformed function may still discard the NaN. Python's profile hook
    is the only way to see a return without slowing every function of the library. It is set only once a NaN exists.
    """
    if (installed := sys.getprofile()) is not None:
        return installed is _ledger.hook
    frame: FrameType | None = sys._getframe()
    outermost = frame
    while frame is not None:
        package = module_of(frame).split(".")[:2]
        if package[0] == "murni" and package != ["murni", "cli"]:  # The command calls the program, not the reverse.
            outermost = frame
        frame = frame.f_back

    def _on_return(frame: FrameType, event: str, value: Any) -> None:
        if frame is outermost and event == "return":
            sys.setprofile(None)
            _ledger.hook = None
            # A linear map keeps values that only its own results can show to matter.
            leaves = tree.leaves(value, is_leaf=lambda node: isinstance(node, LinearMap))
            found = (_ledger.suspects.get(id(_data(x))) for x in leaves if isinstance(x, Concrete))
            if times := [suspect[1] for suspect in found if suspect]:
                raise _ledger.error(min(times))

    _ledger.hook = _on_return
    sys.setprofile(_on_return)
    return True


def is_transforming() -> bool:
    return context.trace is not EAGER and context.trace is not WATCH


@contextlib.contextmanager
def watching(enabled: bool = True) -> Iterator[None]:
    """A block in which this thread looks for NaNs, or does not."""
    if not is_transforming():
        with settings.using(nans=enabled), under(WATCH if enabled else EAGER):
            yield
    elif enabled and not settings.current().nans:
        raise RuntimeError(
            f"debug.nans() cannot begin while {context.trace.name} is in progress, as it looks at results. "
            f"Put it round the outermost call.{at(user_source())}"
        )
    else:
        yield


def watch_from_now(enabled: bool) -> None:
    """Look for NaNs, or stop, in this thread and in those that start later."""
    settings.update(nans=enabled)
    Context.trace = WATCH if enabled else EAGER
    if not is_transforming():
        context.trace = Context.trace
