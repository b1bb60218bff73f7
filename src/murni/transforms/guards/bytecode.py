"""A function's bytecode as a flat list of steps without a stack, which says where each value flows.

`return settings["rate"] * x` becomes

    2: LOAD settings    3: CONSTANT "rate"    4: ITEM(2, 3)    5: LOAD x    6: USE(4, 5)    7: RETURN(6)

An instruction that is not listed here is a USE of what it pops, which is always safe.
"""

import dis
import enum
import itertools
import re
import types
import weakref
from typing import Any, NamedTuple


class Action(enum.Enum):
    CONSTANT = enum.auto()
    EITHER = enum.auto()  # Where two branches meet.
    LOAD = enum.auto()
    STORE = enum.auto()
    IMPORT = enum.auto()
    ATTRIBUTE = enum.auto()
    SET_ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    SET_ITEM = enum.auto()
    CONTAINS = enum.auto()
    ITERATE = enum.auto()
    TEST = enum.auto()
    MATCH = enum.auto()
    FUNCTION = enum.auto()
    CALL = enum.auto()
    RETURN = enum.auto()
    USE = enum.auto()


class Marker(enum.Enum):
    INERT = "a value that holds nothing which can change, such as a number or an Array"
    UNKNOWN = "a new object, or any that has been handed to code which is not followed"


class Step(NamedTuple):
    action: Action
    operands: tuple[int, ...]  # Positions of earlier steps.
    detail: Any  # A name, a constant, a code object, or the keywords of a call.
    span: Any  # Its lines and columns, as `co_positions` gives them.
    is_idle: bool = False  # Its value only goes into a message, or back into its place, as in `calls += 1`.


_INERT, _UNKNOWN, _NULL = 0, 1, -1
_SKIPPED = {"CACHE", "COPY_FREE_VARS", "EXTENDED_ARG", "MAKE_CELL", "NOP", "NOT_TAKEN", "PRECALL", "RESUME"}
_WITHOUT_RESULT = (
    "DELETE_",
    "DICT_",
    "END_",
    "LIST_APPEND",
    "LIST_EXTEND",
    "MAP_ADD",
    "POP_",
    "RAISE",
    "SET_ADD",
    "SET_UPDATE",
)
_READ_OF = {Action.STORE: Action.LOAD, Action.SET_ATTRIBUTE: Action.ATTRIBUTE, Action.SET_ITEM: Action.ITEM}
_LOGGING = {(Action.LOAD, "print"), *((Action.ATTRIBUTE, name) for name in ("debug", "info", "warn", "warning"))}
_PACKS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")
# By instruction: its action, how many values it pops, and whether it pushes one.
_SIMPLE = {
    "BINARY_SUBSCR": (Action.ITEM, 2, True),
    "CONTAINS_OP": (Action.CONTAINS, 2, True),
    "DELETE_ATTR": (Action.SET_ATTRIBUTE, 1, False),
    "GET_ITER": (Action.ITERATE, 1, True),
    "IMPORT_NAME": (Action.IMPORT, 2, True),
    "MATCH_CLASS": (Action.MATCH, 3, True),
    "RETURN_VALUE": (Action.RETURN, 1, False),
    "STORE_ATTR": (Action.SET_ATTRIBUTE, 2, False),
    "STORE_SUBSCR": (Action.SET_ITEM, 3, False),
    "TO_BOOL": (Action.TEST, 1, True),
    "UNARY_NOT": (Action.TEST, 1, True),
}


class _Decoder:
    def __init__(self, code: types.CodeType) -> None:
        self.code, self.span = code, None
        self.steps = [Step(Action.CONSTANT, (), marker, None) for marker in (Marker.INERT, Marker.UNKNOWN)]
        self.stack: list[int] | None = []  # None where control does not fall through.
        self.at_targets: dict[int, list[int]] = {}
        self.keywords: tuple[str, ...] = ()
        self.packs: set[int] = set()

    def add(self, action: Action, *operands: int, detail: Any = None) -> int:
        self.steps.append(Step(action, tuple(x for x in operands if x != _NULL), detail, self.span))
        return len(self.steps) - 1

    def push(self, *values: int) -> None:
        self.stack = [*(self.stack or ()), *values]

    def pop(self, count: int) -> list[int]:
        """An exception handler starts with no known stack, so what lies below is unknown."""
        stack = [*[_UNKNOWN] * (count - len(self.stack or ())), *(self.stack or ())]
        self.stack = stack[: len(stack) - count]
        return stack[len(stack) - count :]

    def merged(self, first: list[int] | None, second: list[int]) -> list[int]:
        pairs = itertools.zip_longest(
            reversed(second if first is None else first), reversed(second), fillvalue=_UNKNOWN
        )
        return [a if a == b else self.add(Action.EITHER, a, b) for a, b in pairs][::-1]

    def branch(self, target: int) -> None:
        self.at_targets[target] = self.merged(self.at_targets.get(target), self.stack or [])

    def decode(self) -> list[Step]:
        for instruction in dis.get_instructions(self.code):
            self.span = tuple(instruction.positions or ())  # type: ignore[assignment]
            if instruction.offset in self.at_targets:
                self.stack = self.merged(self.stack, self.at_targets.pop(instruction.offset))
            if instruction.opcode in dis.hasjrel:
                self.jump(instruction)
            elif instruction.opname not in _SKIPPED:
                self.instruction(instruction, dis.stack_effect(instruction.opcode, instruction.arg))
        return self.steps if self.code.co_name == "<module>" else _with_idle_marked(self.steps)

    def jump(self, instruction: dis.Instruction) -> None:
        name = instruction.opname
        if "_IF_" not in name and name.startswith("JUMP"):
            self.branch(instruction.argval)
            self.stack = None
            return
        (top,) = self.pop(1)
        if "_IF_" in name and "NONE" not in name:
            self.add(Action.TEST, top)
        rest = self.stack
        for jumps in (True, False):  # An iterator stands for its items, so FOR_ITER only repeats the top.
            self.stack = rest
            self.push(*[top] * (1 + dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)))
            if jumps:
                self.branch(instruction.argval)

    def instruction(self, instruction: dis.Instruction, effect: int) -> None:
        name, value = instruction.opname, instruction.argval
        if name == "BINARY_OP" and instruction.argrepr == "[]":
            name = "BINARY_SUBSCR"
        if name in _SIMPLE:
            action, count, has_result = _SIMPLE[name]
            step = self.add(action, *self.pop(count), detail=None if action is Action.ITEM else value)
            self.push(*[step] * has_result)
        elif re.match("(LOAD|STORE)_(FAST|DEREF|GLOBAL|NAME|CLOSURE)", name):
            self.variables(name, value, effect)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self.push(self.add(Action.CONSTANT, detail=value))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self.push(self.add(Action.ATTRIBUTE, *self.pop(1), detail=value), *[_NULL] * effect)
        elif name == "LOAD_SUPER_ATTR":
            self.push(self.add(Action.ATTRIBUTE, self.pop(3)[2], detail=value), *[_NULL] * (effect + 2))
        elif name == "IMPORT_FROM":
            self.push(module := self.pop(1)[0], self.add(Action.ATTRIBUTE, module, detail=value))
        elif name == "BINARY_SLICE":
            self.push(self.add(Action.ITEM, self.pop(3)[0], _INERT))
        elif name in ("UNPACK_SEQUENCE", "UNPACK_EX"):
            items = self.add(Action.ITERATE, *self.pop(1))
            self.push(*[self.add(Action.USE, items) if name == "UNPACK_EX" else items] * (effect + 1))
        elif name in ("CALL", "CALL_KW", "KW_NAMES"):
            self.call(name, instruction.arg or 0)
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            *extras, last = self.pop(1 - effect)
            self.add(Action.USE, *extras)
            self.push(self.add(Action.FUNCTION, detail=self.steps[last].detail) if name == "MAKE_FUNCTION" else last)
        else:
            self.stack_instruction(name, value, effect)

    def stack_instruction(self, name: str, value: Any, effect: int) -> None:
        if name == "PUSH_NULL":
            self.push(_NULL)
        elif name == "COPY":
            self.push(*(values := self.pop(value)), values[0])
        elif name == "SWAP":
            first, *middle, last = self.pop(value)
            self.push(last, *middle, first)
        elif name in ("POP_TOP", "POP_ITER", "END_FOR", "IS_OP"):
            self.pop((name == "IS_OP") - effect)
            self.push(*[_INERT] * (name == "IS_OP"))
        else:
            results = max(effect, 0 if name.startswith(_WITHOUT_RESULT) else 1)
            if name in ("MATCH_KEYS", "MATCH_MAPPING", "MATCH_SEQUENCE", "GET_LEN"):  # These look without popping.
                self.add(Action.USE, *(self.stack or [])[-2:])
            step = self.add(Action.USE, *self.pop(results - effect), detail=name)
            self.push(*[step] * results)
            if name in _PACKS:
                self.packs.add(step)
        if name in ("RAISE_VARARGS", "RERAISE", "RETURN_CONST"):
            self.stack = None

    def variables(self, name: str, value: Any, effect: int) -> None:
        """One instruction may move two variables, as in STORE_FAST_LOAD_FAST."""
        cells = (*self.code.co_cellvars, *self.code.co_freevars)
        for verb, variable in zip(re.findall("LOAD|STORE", name), value if isinstance(value, tuple) else [value]):
            if verb == "STORE":
                self.add(Action.STORE, *self.pop(1), detail=variable)
            elif variable in cells and "DEREF" not in name:  # The cell itself, for a new closure.
                self.push(_INERT)
            else:
                self.push(*[_NULL] * (name == "LOAD_GLOBAL" and effect == 2), self.add(Action.LOAD, detail=variable))

    def call(self, name: str, argument: int) -> None:
        if name == "KW_NAMES":
            self.keywords = self.code.co_consts[argument]
            return
        keywords = self.steps[self.pop(1)[0]].detail if name == "CALL_KW" else self.keywords
        operands, self.keywords = self.pop(argument + 2), ()
        for pack in self.packs.intersection(operands):  # What is written as `f((a, b))` is used by that call.
            self.steps[pack] = self.steps[pack]._replace(span=self.span)
        self.push(self.add(Action.CALL, *operands, detail=keywords))


def _with_idle_marked(steps: list[Step]) -> list[Step]:
    idle, needed = set(), set()
    for position, (action, operands, detail, *_) in reversed(list(enumerate(steps))):
        only_feeds_idle = position in idle and position not in needed
        steps[position] = steps[position]._replace(is_idle=only_feeds_idle)
        if action in _READ_OF and operands and _counts(steps, steps[operands[0]], (_READ_OF[action], detail)):
            idle.add(operands[0])
            operands = operands[1:]
        elif action is Action.USE and (only_feeds_idle or detail == "RAISE_VARARGS"):
            idle.update(operands)
            operands = ()
        elif action is Action.CALL and _is_message(steps[operands[0]]):
            idle.update(operands[1:])
            operands = operands[:1]
        needed.update(operands)
    return steps


def _counts(steps: list[Step], update: Step, read: tuple[Action, Any]) -> bool:
    if update.action is not Action.USE or update.detail != "BINARY_OP":
        return False
    old, amount = (steps[operand] for operand in update.operands)
    return old.action is read[0] and old.detail == read[1] and amount.action is Action.CONSTANT


def _is_message(callee: Step) -> bool:
    name = callee.detail if isinstance(callee.detail, str) else ""
    return (callee.action, name) in _LOGGING or name.endswith(("Error", "_ERROR"))


_decoded: dict[int, list[Step]] = {}  # By identity: equal code objects may differ in their columns.


def steps_of(code: types.CodeType) -> list[Step]:
    if id(code) not in _decoded:
        _decoded[id(code)] = _Decoder(code).decode()
        weakref.finalize(code, _decoded.pop, id(code), None)
    return _decoded[id(code)]


def span_of(frame: types.FrameType) -> Any:
    """The span of the instruction that `frame` is running."""
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
