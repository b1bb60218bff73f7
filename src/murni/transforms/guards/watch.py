"""Watching one trace: the guards that it needs, its live arrays, and the generators that it must not draw from."""

import contextlib
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes, settings, tree
from murni.core.array import Array, Borrowed, Concrete, NumpyArray, importing
from murni.core.graph import Graph
from murni.core.source import at, user_source
from murni.core.tracing import Tracer
from murni.transforms.guards.flow import Site
from murni.transforms.guards.live import Live, Loan, current_site, is_large, with_live_inputs
from murni.transforms.guards.places import (
    MAPPINGS,
    MISSING,
    WHOLE,
    Contents,
    Data,
    Entropy,
    Guard,
    Item,
    Place,
    is_constant,
)
from murni.transforms.guards.reads import Reads


class Watch:
    """Runs a function that is being traced, and works out on what outside it the trace depends."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.written: set[Place] = set()  # Guarded places that the function's own code can change.
        self.inherited: list[Guard] = []
        self.loans: dict[int, tuple[Concrete, Loan]] = {}
        self.lent: list[NumpyArray] = []  # The large arrays that exist outside the function.
        self.frame: types.FrameType | None = None

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], rebuilt: Any) -> Any:
        """`rebuilt` is the tree of the arguments, whose nodes were made for this call alone."""
        fresh = _nodes(rebuilt)
        before = Reads(function, args, kwargs, fresh, lambda *_: False)
        self.lent += [data for data, _ in before.data.values() if is_large(data)]
        small = [Data(data, WHOLE, "") for data, _ in before.data.values() if not is_large(data)]
        states = generator_states(before)
        importing.watches, self.frame = (*importing.watches, self), sys._getframe()
        try:
            result = function(*args, **kwargs)
        finally:
            importing.watches, self.frame = importing.watches[:-1], None
        refuse_draws(before, states)
        noted = (*before.guards.values(), *small, *self.inherited)
        changed = {guard.place: guard for guard in noted if not (guard.holds() or isinstance(guard, Entropy))}
        after = Reads(function, args, kwargs, fresh, self.was_imported) if changed or self.loans else before
        guards = {guard.place: guard for guard in (*self.inherited, *after.guards.values(), *self._data_guards(after))}
        is_strict = settings.current().strict
        for place, guard in guards.items():
            if place not in changed:
                self.guards += [guard] if is_strict or not isinstance(guard, Entropy) else []
            elif is_strict and _feeds_back(old := changed[place]) and (place in after.used or old in self.inherited):
                self.guards.append(old)  # It has failed already, so the next call traces again.
            else:
                self.guards += _unchanged_part(changed[place], guard)
        self.written |= {guard.place for guard in self.guards if guard.place in changed or after.is_written(guard)}
        return result

    def borrow(self, data: NumpyArray, copy: Concrete) -> Concrete:
        """The hook that sees each Array which is made of NumPy data."""
        if not copy.ndim or data.dtype not in dtypes.KINDS or not any(np.may_share_memory(data, x) for x in self.lent):
            return copy
        assert self.frame
        borrowed = Borrowed(copy.buffer, copy.type)
        self.loans[id(borrowed)] = borrowed, Loan(data, copy.buffer, current_site(self.frame))
        return borrowed

    def note_read(self, borrowed: Concrete) -> None:
        if id(borrowed) in self.loans:
            self.loans[id(borrowed)][1].was_read = True

    def inherit(self, guards: Iterable[Guard], written: Iterable[Place], lives: Iterable[Live]) -> None:
        """The function has called another that keeps its own trace."""
        self.inherited += [guard for guard in guards if not isinstance(guard.value, Tracer)]
        self.written.update(written)
        self.lent += [live.data for live in lives]

    def was_imported(self, data: Any, site: Site | None) -> bool:
        loans = (loan for _, loan in self.loans.values() if loan.site == site)
        return is_large(data) and any(np.may_share_memory(loan.data, data) for loan in loans)

    def _data_guards(self, reads: Reads) -> Iterable[Guard]:
        """A large array needs none if each of its uses made an Array of it, since the graph reads those live."""
        for data, sites in reads.data.values():
            if not all(self.was_imported(data, site) for site in sites):
                yield Data(data, WHOLE, reads.label(data))

    def end_loans(self) -> None:
        for borrowed, _ in self.loans.values():
            borrowed.__class__ = Concrete  # Wherever it has been stored, it is an ordinary array from now on.

    def finish(self, graph: Graph, captured: Sequence[Array]) -> tuple[Graph, list[Live], list[Array]]:
        """The graph with the live arrays as its first inputs, those arrays, and its other captures."""
        lives: dict[Any, Live] = {}
        sources: dict[int, Live | Concrete] = {}
        for key, (borrowed, loan) in self.loans.items():
            if not loan.is_current():
                sources[key] = borrowed
                continue
            if loan.was_read:
                self.guards.append(Data(loan.data, WHOLE, "a NumPy array"))
            memory = loan.data.ctypes.data, loan.data.shape, loan.data.strides, loan.data.dtype
            if any(x is borrowed for x in captured):
                sources[key] = lives.setdefault(memory, Live.of(loan.data))
        if not any(id(x) in sources for x in captured):
            return graph, [], list(captured)
        graph = with_live_inputs(graph, [sources.get(id(x)) for x in captured], list(lives.values()))
        return graph, list(lives.values()), [x for x in captured if id(x) not in sources]


def _nodes(root: Any) -> dict[int, Any]:
    found, pending = {}, [root]
    while pending:
        if kind := tree.kind_of(type(node := pending.pop())):
            found[id(node)] = node
            pending += kind.flatten(node)[0]
    return found


def _feeds_back(before: Guard) -> bool:
    """Whether a place that tracing has changed is a number or a sequence, which the next call would see changed."""
    if isinstance(before, Contents):
        return not isinstance(before.holder, MAPPINGS)
    return before.value is not None and is_constant(before.value)


def _unchanged_part(before: Guard, after: Guard) -> list[Guard]:
    """The guards for a place that tracing itself has changed.

    A counter or a log is the function's side effect, and no input. What it filled in for the first time, or an entry
    that it left alone, can still be changed from outside.
    """
    if before.value is None or before.value is MISSING or not after.holds():
        return [after] if before is not after and not isinstance(after.value, Tracer) else []
    if isinstance(after, Contents) and isinstance(after.holder, MAPPINGS):
        count = len(before.value) // 2
        entries = [Item(after.holder, key, f"{after.label}[{key!r}]") for key in before.value[:count]]
        return [entry for entry, old in zip(entries, before.value[count:]) if entry.value is old]
    return []


def _state(generator: Any) -> bytes:
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def generator_states(reads: Reads) -> list[bytes]:
    return [*map(_state, reads.generators.values())]


def refuse_draws(reads: Reads, states: list[bytes]) -> None:
    for generator, state in zip(reads.generators.values(), states):
        if _state(generator) != state and settings.current().strict:
            raise TypeError(
                f"The random generator {reads.label(generator)} was drawn from while tracing, so every call or step "
                "would repeat that one draw. Pass a murni.random.key and draw with murni.random, or draw outside "
                f"and pass the numbers in.{at(user_source())}"
            )


@contextlib.contextmanager
def without_draws(function: Any) -> Iterator[None]:
    """For tracing the body of a loop, which runs once for all its steps. Within `jit`, that one is watching."""
    if importing.watches or not settings.current().strict:
        yield
        return
    reads = Reads(map, [function], {}, (), lambda *_: False)
    states = generator_states(reads)
    yield
    refuse_draws(reads, states)
