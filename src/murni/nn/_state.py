"""Explicit state for layers that remember something between calls, such as batch norm."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from murni.core import tree
from murni.core.array import as_array
from murni.nn._editing import map_modules
from murni.nn._layer_tools import invalid
from murni.nn._module import Module, walk, with_parts

T = TypeVar("T")


class State(Mapping[str, Any]):
    """An immutable mapping, and a pytree, from the slot of each stateful layer to what it remembers."""

    def __init__(self, slots: Mapping[str, Any]) -> None:
        self._slots = dict(sorted(slots.items()))

    def __getitem__(self, slot: str) -> Any:
        return self._slots[slot]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)

    def __or__(self, changes: Mapping[str, Any]) -> "State":
        return State({**self, **changes})

    def __repr__(self) -> str:
        return f"State({self._slots!r})"


tree.register(
    State,
    tree.NodeKind(
        lambda state: (state.values(), tuple(state)),
        lambda slots, values: State(dict(zip(slots, values))),
        lambda state: map(tree.DictKey, state),
    ),
)


class StatefulLayer(Module):
    """The base of layers that are called as `y, state = layer(x, state)`. `init_state` gives each its `slot`."""

    slot: str | None = dataclasses.field(default=None, init=False)

    @abc.abstractmethod
    def initial_state(self) -> Any:
        """The pytree of arrays that this layer starts from."""

    def read(self, state: State) -> Any:
        """This layer's part of `state`."""
        if self.slot is None or not isinstance(state, State) or self.slot not in state:
            raise invalid(self, "it needs the model and the state that `model, state = nn.init_state(model)` gives.")
        return state[self.slot]

    def write(self, state: State, value: Any) -> State:
        """`state` with `value`, in the dtypes of the old one, as this layer's part."""
        value = tree.tree_map(lambda old, new: as_array(new).astype(old.dtype), self.read(state), value)
        return state | {str(self.slot): value}


def slots(model: Any) -> list[str]:
    """The slots of all stateful layers in `model`."""
    return [str(part.slot) for _, part in walk(model) if isinstance(part, StatefulLayer)]


def init_state(model: T) -> tuple[T, State]:
    """A copy of `model` whose stateful layers each have a slot, named by their path, and their initial state."""
    found: dict[str, Any] = {}

    def assign(path: str, module: Any) -> Any:
        if isinstance(module, StatefulLayer):
            found[path or "self"] = module.initial_state()
            return with_parts(module, {"slot": path or "self"})
        if hasattr(module, "_stacked_state"):
            found.update({slot: module._stacked_state(found[slot]) for slot in slots(module)})
        return module

    return map_modules(assign, model), State(found)
