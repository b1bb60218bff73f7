"""Dense layers and embeddings."""

from collections.abc import Callable
from typing import Any, Literal

from murni import numpy as jnp
from murni import random
from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.nn._compose import Stack
from murni.nn._layer_tools import example, invalid, size, uniform
from murni.nn._module import Module
from murni.nn.functions import identity, relu
from murni.primitives.effects import fail_where

Features = int | Literal["scalar"]


class Linear(Module):
    """`weight @ x + bias`, from [in_features] to [out_features]. A size of "scalar" means no axis."""

    weight: Array
    bias: Array | None
    in_features: Features
    out_features: Features

    def __init__(
        self, in_features: Features, out_features: Features, use_bias: bool = True, dtype: Any = None, *, key: Array
    ) -> None:
        inputs = 1 if in_features == "scalar" else size(self, "in_features", in_features, least=0)
        outputs = 1 if out_features == "scalar" else size(self, "out_features", out_features, least=0)
        weight_key, bias_key = random.split(key)
        self.weight = uniform(weight_key, (outputs, inputs), inputs, dtype)
        self.bias = uniform(bias_key, (outputs,), inputs, dtype) if use_bias else None
        self.in_features = "scalar" if in_features == "scalar" else inputs
        self.out_features = "scalar" if out_features == "scalar" else outputs

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        weight, bias = self.weight, self.bias
        x = example(self, x)[None] if self.in_features == "scalar" else example(self, x, weight.shape[-1])
        y = jnp.matmul(weight, x) if bias is None else jnp.matmul(weight, x) + bias
        return y.reshape(()) if self.out_features == "scalar" else y


class MLP(Module):
    """`depth` hidden layers of `width_size`, from [in_size] to [out_size].

    Activations get the whole vector. With `scan`, the equal hidden layers are stacked and compile once.
    """

    layers: tuple[Any, ...]
    activation: Callable[[Array], Array]
    final_activation: Callable[[Array], Array]

    def __init__(
        self,
        in_size: Features,
        out_size: Features,
        width_size: int,
        depth: int,
        activation: Callable[[Array], Array] = relu,
        final_activation: Callable[[Array], Array] = identity,
        use_bias: bool = True,
        use_final_bias: bool = True,
        dtype: Any = None,
        *,
        scan: bool = False,
        key: Array,
    ) -> None:
        depth = size(self, "depth", depth, least=0)
        sizes: list[Features] = [in_size, *[width_size] * depth, out_size]
        layers: list[Any] = [
            Linear(sizes[i], sizes[i + 1], use_bias if i < depth else use_final_bias, dtype, key=layer_key)
            for i, layer_key in enumerate(random.split(key, depth + 1))
        ]
        if scan and depth > 1:
            layers[1:-1] = [Stack(layers[1:-1])]
        self.layers, self.activation, self.final_activation = tuple(layers), activation, final_activation

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        for layer in self.layers[:-1]:
            if isinstance(layer, Stack):
                x, _ = layer.scan(lambda hidden, x, _: (self.activation(hidden(x)), None), x)
            else:
                x = self.activation(layer(x))
        return self.final_activation(self.layers[-1](x))


class Embedding(Module):
    """A table of vectors. Maps an integer, or an array of them, to rows; an index outside the table is an error."""

    weight: Array

    def __init__(
        self,
        num_embeddings: int | None = None,
        embedding_size: int | None = None,
        weight: Any = None,
        dtype: Any = None,
        *,
        key: Array | None = None,
    ) -> None:
        if weight is not None:
            expected = ("any" if n is None else n for n in (num_embeddings, embedding_size))
            self.weight = example(self, jnp.asarray(weight, dtype), *expected, name="weight")
        elif key is None:
            raise invalid(self, "give either a weight, or both sizes and a key.")
        else:
            shape = size(self, "num_embeddings", num_embeddings), size(self, "embedding_size", embedding_size)
            self.weight = random.normal(key, shape, dtypes.explicit_or_float(dtype))

    @property
    def num_embeddings(self) -> int:
        return self.weight.shape[-2]

    @property
    def embedding_size(self) -> int:
        return self.weight.shape[-1]

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        index, rows = as_array(x), self.num_embeddings
        if not dtypes.is_integer(index.dtype):
            raise invalid(self, f"its input must hold integers, but is {index.type}.")
        index = index if index.itemsize >= 4 else index.astype(dtypes.int32)
        message = f"Embedding: index {{}} is outside the table of {rows} rows."
        fail_where((index < 0) | (index >= rows), IndexError, message, index)
        return jnp.take(self.weight, index, axis=0, mode="clip")
