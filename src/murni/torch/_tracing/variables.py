"""PyTorch's tensors, which change in place and share memory, in terms of values, which do neither."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from murni.torch._program import Value
from murni.torch._tracing.building import Builder


@dataclasses.dataclass(eq=False)
class Variable:
    example: Any
    value: Value | None = None
    version: int = 0

    def read(self) -> Value:
        assert self.value is not None
        return self.value

    def write(self, value: Value) -> None:
        self.value, self.version = value, self.version + 1

    def root(self) -> "Variable":
        return self


class Stored(Variable):
    """A parameter, a buffer or a constant. A constant is given to the module that first reads it."""

    def __init__(self, builder: Builder, tensor: torch.Tensor, example: Any) -> None:
        super().__init__(example)
        self.builder, self.tensor = builder, tensor

    def _is_held(self) -> bool:
        members = self.builder.members
        if members.holder(members.root, self.tensor) is None and (found := members.attribute_holder(self.tensor)):
            self.tensor = members.adopt(*found, self.tensor)
        return members.holder(members.root, self.tensor) is not None

    def read(self) -> Value:
        builder, tensor = self.builder, self.tensor
        if self.value is not None:
            return self.value
        if self._is_held():
            return builder.read(self.tensor, self.example)
        if tensor.numel() <= 8 and (tensor.numel() or tensor.ndim == 1):
            return builder.emit("jnp.array(_0, _1)", tensor.tolist(), tensor.dtype, example=self.example)
        self.tensor = builder.members.adopt(builder.scope.module, "constant", tensor)
        return builder.read(self.tensor, self.example)

    def write(self, value: Value) -> None:
        self.version += 1
        if self._is_held():
            self.builder.write(self.tensor, value)
        else:
            self.value = value


class View(Variable):
    """A tensor that shares the memory of `base`. `get` takes it from a value of that, and `put` gives a new one."""

    def __init__(
        self, base: Variable, example: Any, get: Callable[[Value], Value], put: Callable[[Value, Value], Value]
    ) -> None:
        super().__init__(example, get(base.read()), base.root().version)
        self.base, self.get, self.put = base, get, put
        self.entries: list[Any] | None = None  # For a view by indexing, the index, and where it was written.
        self.frames: Any = None

    def read(self) -> Value:
        if self.version != self.root().version:
            self.value, self.version = self.get(self.base.read()), self.root().version
        return super().read()

    def write(self, value: Value) -> None:
        self.base.write(self.put(self.base.read(), value))
        self.value, self.version = value, self.root().version

    def root(self) -> Variable:
        return self.base.root()


def current(item: Any) -> Any:
    """`item` with the present value of each variable."""
    if isinstance(item, list | tuple):
        return list(map(current, item))
    if isinstance(item, dict):
        return {key: current(part) for key, part in item.items()}
    return item.read() if isinstance(item, Variable) else item
