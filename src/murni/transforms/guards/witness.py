"""Seeing which code a trace really runs, where reading the code beforehand cannot tell."""

import sys
import types
from collections.abc import Callable
from typing import Any

from murni.transforms.guards.ownership import is_followed


class Witness:
    """While it is entered, it notes each function that starts. That slows Python, so most traces have none.

    What the user's `exec` or `eval` runs becomes a function for each of its namespaces. `examine` gets those of a new
    text before it runs.
    """

    def __init__(self, examine: Callable[[types.FunctionType], object] = id) -> None:
        self.examine, self.saw_all = examine, False
        self.started: dict[int, types.CodeType] = {}
        self.executed: dict[tuple[types.CodeType, int], types.FunctionType] = {}
        self.texts: set[types.CodeType] = set()

    def __enter__(self) -> None:
        self.outer = sys.gettrace()  # A debugger's, or that of a trace around this one.
        sys.settrace(self)

    def __exit__(self, *_: object) -> None:
        self.saw_all = sys.gettrace() is self  # Otherwise a debugger has started or stopped, and its choice stands.
        if self.saw_all:
            sys.settrace(self.outer)

    def __call__(self, frame: types.FrameType, event: Any, argument: Any) -> Any:
        code = self.started[id(frame.f_code)] = frame.f_code
        if code.co_name == "<module>" and is_followed(frame.f_back):
            self._note(code, frame.f_globals)
            if frame.f_locals is not frame.f_globals:
                self._note(code, frame.f_locals)
            self.texts.add(code)
        if self.outer is None:
            return None
        local = self.outer(frame, event, argument)
        if sys.gettrace() is not self:  # Some, such as coverage.py's, install themselves again when they are called.
            self.outer = sys.gettrace()
            sys.settrace(self)
        return local

    def _note(self, code: types.CodeType, names: Any) -> None:
        function = self.executed[code, id(names)] = _as_function(code, names)
        if code not in self.texts:
            self.examine(function)


def _as_function(code: types.CodeType, names: Any) -> types.FunctionType:
    """A function's globals must be a dict. Of any other mapping, the code that made it has read what it holds."""
    return types.FunctionType(code, names if isinstance(names, dict) else {})
