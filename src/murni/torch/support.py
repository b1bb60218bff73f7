"""What converted and ported models need beside `murni.nn` and `murni.torch.aten`. None of it needs PyTorch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import murni
from murni import lax, random
from murni.core.array import Array
from murni.torch._arguments import Shaped, expects
from murni.torch._generating.models import Generating
from murni.torch._layers import BatchNorm, Stateful
from murni.torch._output import Output
from murni.torch._sizes import require, sym_max, sym_min, with_size

__all__ = [
    "BatchNorm", "Generating", "Output", "Shaped", "Stateful", "batched", "expects", "key_stream", "require", "sym_max",
    "sym_min", "with_backward", "with_size", "with_values",
]  # fmt: skip


def batched(layer: Callable[[Array], Array], x: Array, ndim: int = 1) -> Array:
    """Apply a layer whose one example has `ndim` axes to the last axes of `x`."""
    for _ in range(x.ndim - ndim):
        layer = murni.vmap(layer)
    return layer(x)


def key_stream(key: Array | None) -> Iterator[Any]:
    """Endless independent keys, or endless None where there is no key."""
    return (None if key is None else random.fold_in(key, count) for count in itertools.count())


def with_backward(forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Array) -> Any:
    """`forward(*inputs)`, which gives a tuple, with the gradients `backward(*inputs, *cotangents)`."""

    def pull_back(inputs: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Any, ...]:
        return tuple(backward(*inputs, *cotangents))

    function = murni.custom_vjp(forward)
    function.defvjp(lambda *inputs: (forward(*inputs), inputs), pull_back)
    return function(*inputs)


_second = murni.custom_jvp(lambda x, values: values)
_second.defjvp(lambda primals, tangents: (_second(*primals), tangents[0]))


def with_values(x: Array, values: Array) -> Array:
    """`values`, whose gradient goes to `x`, as after a write to `x.data` or under `no_grad`."""
    return _second(x, lax.stop_gradient(values))
