"""The warning for two draws from one random key in a traced function.

A traced function notes its draws, and the graphs that it calls. Keys are then compared by how they were computed, so
`keys[0]` written twice is one key. Nothing of this is in the graph IR, and nothing runs when the program does.
"""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.core.errors import KeyReuseWarning, warn
from murni.core.graph import Atom, Graph, Var
from murni.core.source import Source, replay, user_frames
from murni.core.staging import StagingTrace, stage
from murni.core.tracing import EAGER, Trace
from murni.transforms.arguments import Function
from murni.transforms.autodiff.partial import PartialTrace
from murni.transforms.batching.interpreter import Example
from murni.transforms.diagnostics.nans.watching import WATCH, is_transforming
from murni.transforms.guards.closures import in_progress
from murni.transforms.guards.ownership import is_framework

_CONSTANTS = "constants"


class _Line(NamedTuple):
    source: Source
    is_framework: bool


class _Draw(NamedTuple):
    name: str
    stack: tuple[_Line, ...]  # The user's lines that lead to it, outermost first.
    reported: set[Any]  # Shared by all the calls of one graph, which is audited by itself and in each caller.


class _Note(NamedTuple):
    """A draw from `operands[0]`, a clone of it, or a call of graphs."""

    kind: str  # "draw", "clone", "call", "branch" or "loop"
    operands: Sequence[Any]
    draw: _Draw | None = None
    stack: tuple[_Line, ...] = ()  # Within the graph that holds this note.
    graphs: Sequence[tuple[Graph, int]] = ()  # Each with how many of the operands are its inputs.
    fixed: int = 0  # For a loop: how many operands are the same in every step. The carries follow.


# For each transformation in progress: the notes for its graph, or the audit of one that computes at once.
_kept: "weakref.WeakKeyDictionary[Trace, Any]" = weakref.WeakKeyDictionary()


class _Allowed(threading.local):
    within: tuple[Trace | None, ...] = ()  # The recording traces that take no notes for now.


_allowed = _Allowed()


def allowing_reuse(function: Function) -> Function:
    """`function`, for a solver that calls it again and again, and should see the same noise each time."""

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        outer, _allowed.within = _allowed.within, (*_allowed.within, _recording(_scopes()))
        try:
            return function(*args, **kwargs)
        finally:
            _allowed.within = outer

    return call


def note_draw(name: str, key: Array) -> None:
    if is_transforming():
        _note(_Note("draw", [key], _Draw(name, (), set())))


def note_clone(key: Array) -> None:
    if is_transforming():
        _note(_Note("clone", [key]))


def note_call(graph: Graph, operands: Sequence[Array]) -> None:
    note_branches([(graph, operands)], "call")


def note_branches(branches: Sequence[tuple[Graph, Sequence[Array]]], kind: str = "branch") -> None:
    """At most one of these graphs runs, on its own operands."""
    if drawing := [(graph, operands) for graph, operands in branches if _notes(graph)]:
        graphs = [(graph, len(operands)) for graph, operands in drawing]
        _note(_Note(kind, [x for _, operands in drawing for x in operands], graphs=graphs))


def note_loop(body: Graph, fixed: Sequence[Array], state: Sequence[Array]) -> None:
    if _notes(body):
        _note(_Note("loop", [*fixed, *state], graphs=[(body, len(fixed) + len(state))], fixed=len(fixed)))


def _notes(graph: Graph) -> list[_Note]:
    return graph.derived(_Note, list)


def _scopes() -> list[Trace]:
    return [trace for trace in in_progress() if trace is not EAGER and trace is not WATCH]


def _recording(scopes: Sequence[Trace]) -> StagingTrace | None:
    return next((x for x in scopes if isinstance(x, StagingTrace) and not isinstance(x, PartialTrace)), None)


def _stack() -> tuple[_Line, ...]:
    """The user's lines within the function that is being recorded, or else the one that led to it."""
    frames = [*user_frames(stage.__code__)] or [*itertools.islice(user_frames(), 1)]
    return tuple(_Line(Source(frame.f_code.co_filename, frame.f_lineno), is_framework(frame)) for frame in frames[::-1])


def _note(note: _Note) -> None:
    if replay.source is not None:  # A derivative rule may well repeat a draw.
        return
    scopes = _scopes()
    if (recording := _recording(scopes)) in _allowed.within:
        return
    note = note._replace(stack=_stack())
    passed = scopes[: scopes.index(recording)] if recording else scopes
    values = [_unwrapped(x, passed) for x in note.operands]
    if any(trace.owns(x) for trace in passed for x in values if isinstance(trace, PartialTrace)):
        return  # The key is an unknown, which no other graph may hold.
    if recording is None:
        (_kept.setdefault(scopes[-1], _Audit()) if scopes else _Audit()).take_now(note, values)
        return
    if recording not in _kept:
        _kept[recording] = []
        recording.when_finished.append(functools.partial(_finished, _kept[recording]))
    _kept[recording].append(note._replace(operands=[_atom(recording, x) for x in values]))


def _unwrapped(x: Array, traces: Sequence[Trace]) -> Array:
    while isinstance(x, Example) and x.owner in traces:
        x = x.batch
    return x


def _atom(trace: StagingTrace, x: Array) -> Atom:
    """Only whole numbers can lead to a key; a variable that nothing defines stands for any other value."""
    return Var(x.type) if dtypes.is_inexact(x.dtype) else trace.atom(x)


def _finished(notes: list[_Note], graph: Graph) -> None:
    _notes(graph).extend(notes)
    _Audit().run(graph, [object() for _ in graph.inputs], {})


Seen = dict[Any, tuple[_Draw, bool]]  # For each key: its first draw, and whether that is sure to happen.


class _Audit:
    """Names every value by how it was computed, and finds the names that are drawn from twice."""

    def __init__(self) -> None:
        self.names: dict[Any, int] = {}
        self.parents: dict[Any, Sequence[Any]] = {}
        self.cloned: set[Any] = set()
        self.seen: Seen = {}
        self.stack: tuple[_Line, ...] = ()

    def named(self, recipe: Any, parents: Sequence[Any]) -> int:
        name = self.names.setdefault(recipe, len(self.names))
        self.parents[name] = parents
        return name

    def constant(self, x: Any) -> Any:
        if type(x) is not Concrete or dtypes.is_inexact(x.dtype) or x.size > 4096:
            return object()
        return self.named((x.type.strong, x.buffer.tobytes()), [_CONSTANTS])

    def take_now(self, note: _Note, values: Sequence[Array]) -> None:
        self.take(note, [*map(self.constant, values)], self.seen)

    def run(self, graph: Graph, inputs: Sequence[Any], seen: Seen) -> list[Any]:
        """Take the notes of `graph`, and give the names of its results."""
        names = dict(zip(graph.inputs, inputs))

        def name(atom: Atom) -> Any:
            return names.setdefault(atom, object()) if type(atom) is Var else self.constant(atom)

        for op in graph.ops:
            if not op.primitive.multiple and not dtypes.is_inexact(op.output.type.dtype):
                parents = [*map(name, op.inputs)]
                names[op.output] = self.named((op.primitive, repr(op.params), *parents), parents)
        for note in _notes(graph):
            self.take(note, [*map(name, note.operands)], seen)
        return [*map(name, graph.outputs)]

    def take(self, note: _Note, operands: list[Any], seen: Seen) -> None:
        outer, self.stack = self.stack, self.stack + note.stack
        if note.draw:
            self.merge(seen, {operands[0]: (note.draw._replace(stack=self.stack), True)})
        elif note.kind == "clone":  # What is computed from a constant keeps no trace of it.
            self.cloned.add(_CONSTANTS if _CONSTANTS in self.parents.get(operands[0], ()) else operands[0])
        elif note.kind == "call":
            self.run(note.graphs[0][0], operands, seen)
        elif note.kind == "loop":
            self.loop(note.graphs[0][0], operands, note.fixed, seen)
        else:
            either: Seen = {}
            for graph, count in note.graphs:
                own: Seen = {}
                self.run(graph, operands[:count], own)
                either |= {key: (draw, False) for key, (draw, _) in own.items()}
                del operands[:count]
            self.merge(seen, either)
        self.stack = outer

    def loop(self, body: Graph, operands: list[Any], fixed: int, seen: Seen) -> None:
        """Two steps show a key that is the same in all."""
        for _ in range(2):
            slices = [object() for _ in body.inputs[len(operands) :]]
            operands[fixed:] = self.run(body, operands + slices, seen)[: len(operands) - fixed]

    def merge(self, seen: Seen, new: Seen) -> None:
        for key, (draw, sure) in new.items():
            if key not in seen:
                seen[key] = draw, sure
            elif (sure or seen[key][1]) and not self.is_cloned(key):  # Two `cond`s may exclude each other.
                _report(seen[key][0], draw)

    def is_cloned(self, key: Any) -> bool:
        pending, visited = [key] * bool(self.cloned), set()
        while pending:
            if (name := pending.pop()) in self.cloned:
                return True
            if name not in visited:
                visited.add(name)
                pending += self.parents.get(name, ())
        return False


def _report(first: _Draw, second: _Draw) -> None:
    shared = len([*itertools.takewhile(bool, map(operator.eq, first.stack[:-1], second.stack[:-1]))])
    if not second.stack or (parted := (first.stack[shared:], second.stack[shared:])) in second.reported:
        return
    second.reported.add(parted)
    if parted[1][0].is_framework:  # The user can do nothing about it.
        return
    again = ", in another call or loop step," * (first.reported is second.reported)
    places = [
        f"random.{draw.name} at {lines[-1].source.quoted()}"
        + f"\n    called from {lines[0].source.quoted()}" * (len(lines) > 1)
        for draw, lines in zip((first, second), parted)
    ]
    warn(
        KeyReuseWarning,
        "Two draws use one random key, so their numbers are not independent. Give each its own key from random.split "
        "or random.fold_in, or mark the reuse as meant with random.clone."
        f"\n  first {places[0]}\n  then{again} {places[1]}",
        parted[1][0].source,
    )
