"""Watching one trace: the guards that it needs, its live arrays, and the generators that it must not draw from."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from murni.core import dtypes, settings, tree
from murni.core.array import Array, Borrowed, Concrete, NumpyArray, importing
from murni.core.graph import Graph
from murni.core.tracing import Tracer
from murni.transforms.guards.draws import generator_states, refuse_draws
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
    Place,
    Unwitnessed,
    is_constant,
)
from murni.transforms.guards.reads import Reads
from murni.transforms.guards.witness import Witness


class Watch:
    """Runs a function that is being traced, and works out on what outside it the trace depends."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        # Guarded places that may be a library's bookkeeping: a cache that grows, or a counter that it advances.
        self.clerical: set[Place] = set()
        self.inherited: list[Guard] = []
        self.loans: dict[int, tuple[Concrete, Loan]] = {}
        self.lent: list[NumpyArray] = []  # The large arrays that exist outside the function.
        self.frame: types.FrameType | None = None

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], rebuilt: Any) -> Any:
        """`rebuilt` is the tree of the arguments, whose nodes were made for this call alone."""
        fresh = _nodes(rebuilt)
        noted: list[Guard] = []
        drawn: list[tuple[Reads, list[bytes]]] = []

        def examine(reads: Reads) -> Reads:
            self.lent += [data for data, _ in reads.data.values() if is_large(data)]
            # A large array is worth a copy here only if the function has a statement that could change it.
            may_change = (x for x, _ in reads.data.values() if not is_large(x) or (id(x), WHOLE) in reads.written)
            noted.extend([*reads.guards.values(), *(Data(x, WHOLE, reads.label(x)) for x in may_change)])
            drawn.append((reads, generator_states(reads)))
            return reads

        before = examine(Reads(function, args, kwargs, fresh, lambda *_: False))
        witness = Witness(lambda executed: examine(Reads(executed, (), {}, fresh, lambda *_: False)))
        importing.watches, self.frame = (*importing.watches, self), sys._getframe()
        try:
            with witness if before.needs_witness else contextlib.nullcontext():
                result = function(*args, **kwargs)
        finally:
            importing.watches, self.frame = importing.watches[:-1], None
        for reads, states in drawn:
            refuse_draws(reads, states)
        changed = {g.place: g for g in (*noted, *self.inherited) if not (g.holds() or isinstance(g, Entropy))}
        # A second pass, even if no guard has changed: tracing may have imported a module, or filled a cache or a
        # framework's object, and no guard sees those.
        after, is_strict = Reads(function, args, kwargs, fresh, self.was_imported, witness), settings.current().strict
        if after.needs_witness and not witness.saw_all:
            self.guards.append(Unwitnessed(function, WHOLE, "code"))
        inherited = {guard.place: guard for guard in self.inherited}
        own = [guard for guard in after.guards.values() if guard.place in after.used or not is_constant(guard.value)]
        own = [guard for guard in own if not (isinstance(guard.value, Tracer) and witness.executed)]  # Of dead frames.
        for place, guard in (inherited | {g.place: g for g in (*own, *self._data_guards(after))}).items():
            is_used = place in after.used or place in inherited or isinstance(guard, Data)
            if isinstance(guard, Entropy):
                self.guards += [guard] * is_strict
                self.clerical.update([place] * (place not in after.used_at_home))
            elif place not in changed:
                self.guards.append(guard)
                self.clerical.update([place] * (_is_mapping(guard) and place in after.written))
            elif is_strict and is_used and _feeds_back(changed[place]):
                self.guards.append(changed[place])  # It has failed already, so the next call traces again.
                self.clerical.update([place] * (place not in after.used_at_home and not isinstance(guard, Data)))
            else:
                self.guards += _unchanged_part(changed[place], guard)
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

    def inherit(self, guards: Iterable[Guard], clerical: Iterable[Place], lives: Iterable[Live]) -> None:
        """The function has called another that keeps its own trace."""
        self.inherited += [guard for guard in guards if not isinstance(guard.value, Tracer)]
        self.clerical.update(clerical)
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


def _is_mapping(guard: Guard) -> bool:
    return isinstance(guard, Contents) and isinstance(guard.holder, MAPPINGS)


def _feeds_back(before: Guard) -> bool:
    """Whether a place that tracing has changed is state, and no cache that has been filled."""
    return before.value is not None and before.value is not MISSING and not _is_mapping(before)


def _unchanged_part(before: Guard, after: Guard) -> list[Guard]:
    """The guards for a place that tracing itself has changed.

    A counter or a log is the function's side effect, and no input. What it filled in for the first time, or an entry
    that it left alone, can still be changed from outside.
    """
    if before.value is None or before.value is MISSING or not after.holds():
        return [after] if before is not after and not isinstance(after.value, Tracer) else []
    return [entry for entry in before.lasting() if entry.holds()]
