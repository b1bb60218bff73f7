"""`jax.ad_checkpoint`: policies that say which results a `checkpoint` keeps."""

import types
from collections.abc import Callable
from typing import Any

from murni.compat._call_forms import checkpoint
from murni.core import tree
from murni.core.array import as_array
from murni.core.primitive import Primitive
from murni.primitives.elementwise import elementwise

__all__ = ["checkpoint", "checkpoint_name", "checkpoint_policies", "remat"]

Policy = Callable[..., bool]

remat = checkpoint
_label_p = elementwise(
    "label",
    lambda x, label: x,
    "biufck",
    tangents=[lambda tangent, *_, label: tangent],
    cotangents=[lambda cotangent, x, label: cotangent],
    expand=lambda x, label: x,
)


def checkpoint_name(x: Any, name: str) -> Any:
    """The tree `x`, with a name that a policy can refer to."""
    return tree.tree_map(lambda leaf: _label_p.bind(as_array(leaf), label=name), x)


def _dots(primitive: Primitive, *_: Any, **__: Any) -> bool:
    return primitive.name in ("dot", "conv")


def _unbatched_dots(primitive: Primitive, *operands: Any, **params: Any) -> bool:
    if primitive.name != "dot":
        return False
    assert primitive.factors is not None
    (left, right), (result,), _ = primitive.factors(*operands, **params)
    return not set(left) & set(right) & set(result)


def _only_these(*names: str) -> Policy:
    return lambda primitive, *_, **params: primitive is _label_p and params["label"] in names


def _other_names(*names: str) -> Policy:
    return lambda primitive, *_, **params: primitive is _label_p and params["label"] not in names


def _anything_but(*names: str) -> Policy:
    return lambda primitive, *_, **params: primitive is not _label_p or params["label"] not in names


def _either(first: Policy, second: Policy) -> Policy:
    return lambda *args, **params: first(*args, **params) or second(*args, **params)


checkpoint_policies = types.SimpleNamespace(
    everything_saveable=lambda *_, **__: True,
    nothing_saveable=lambda *_, **__: False,
    dots_saveable=_dots,
    checkpoint_dots=_dots,
    dots_with_no_batch_dims_saveable=_unbatched_dots,
    checkpoint_dots_with_no_batch_dims=_unbatched_dots,
    save_only_these_names=_only_these,
    save_any_names_but_these=_other_names,
    save_anything_except_these_names=_anything_but,
    save_from_both_policies=_either,
)
