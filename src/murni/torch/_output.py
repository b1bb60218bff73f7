"""The record that stands for a dataclass or a Hugging Face `ModelOutput`."""

from collections.abc import Iterator, Mapping
from typing import Any

from murni.core import tree


class Output(Mapping[str, Any]):
    """An immutable pytree whose fields are read as `out.logits`, `out["logits"]` or `out[0]`.

    As in Hugging Face's `ModelOutput`, a field that is None is an attribute, but no key and no position.
    """

    def __init__(self, /, **fields: Any) -> None:
        vars(self).update(fields)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"An Output is immutable. Make another: Output(**{{**output, {name!r}: value}}).")

    def __getitem__(self, key: str | int | slice) -> Any:
        if not isinstance(key, str):
            return self.to_tuple()[key]
        if vars(self).get(key) is None:
            raise KeyError(key)
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self[name] for name in self)

    def __repr__(self) -> str:
        return f"Output({', '.join(f'{name}={self[name]!r}' for name in self)})"


tree.register(
    Output,
    tree.NodeKind(
        lambda output: (vars(output).values(), tuple(vars(output))),
        lambda names, values: Output(**dict(zip(names, values))),
        lambda output: map(tree.GetAttrKey, vars(output)),
    ),
)
