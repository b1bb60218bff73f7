"""Classes with SciPy's constructors as pytrees."""

from collections.abc import Sequence
from typing import Any

from murni.core import tree


def register_attributes(cls: type, children: Sequence[str], statics: Sequence[str] = ()) -> None:
    """Make `cls` a node that is rebuilt from its attributes, without its `__init__`, which computes and checks them."""

    def flatten(node: Any) -> tuple[list[Any], Any]:
        return [getattr(node, name) for name in children], tuple(getattr(node, name) for name in statics) or None

    def unflatten(data: Any, values: Sequence[Any]) -> Any:
        node: Any = object.__new__(cls)
        vars(node).update(zip((*children, *statics), (*values, *(data or ()))))
        return node

    tree.register(cls, tree.NodeKind(flatten, unflatten, lambda _: map(tree.GetAttrKey, children)))
