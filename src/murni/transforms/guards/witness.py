"""Seeing which code a trace really runs, where reading the code beforehand cannot tell."""

import inspect
import sys
import types
from collections import defaultdict
from typing import Any


class Witness:
    """While it is entered, it notes each function that starts. That slows Python, so most traces have none."""

    def __init__(self) -> None:
        self.started: dict[int, types.CodeType] = {}
        # What `exec` and `eval` ran, by the identity of the code that called them.
        self.executed: dict[int, dict[types.CodeType, None]] = defaultdict(dict)

    def __enter__(self) -> None:
        self.outer = sys.gettrace()  # A debugger's, or that of a trace around this one.
        sys.settrace(self)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self.outer)

    def __call__(self, frame: types.FrameType, event: Any, argument: Any) -> Any:
        code = self.started[id(frame.f_code)] = frame.f_code
        if not code.co_flags & inspect.CO_NEWLOCALS and frame.f_back:
            self.executed[id(frame.f_back.f_code)][code] = None
        if self.outer is None:
            return None
        local = self.outer(frame, event, argument)
        sys.settrace(self)  # Some, such as coverage.py's, install themselves again when they are called.
        return local
