"""`jax.example_libraries.stax`: a layer is a pair, `init(key, shape) -> (shape, params)` and `apply(params, x)`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import murni.numpy as jnp
from murni import lax, random
from murni.nn.functions import elu, gelu, leaky_relu, log_softmax, relu, selu, sigmoid, softmax, softplus, standardize
from murni.nn.initializers import glorot_normal, normal, ones, zeros
from murni.transforms.arguments import Function
from murni.transforms.shapes import ShapeDtypeStruct, eval_shape

Layer = tuple[Function, Function]
glorot, randn, logsoftmax = glorot_normal, normal, log_softmax


def _stateless(function: Function, shape_rule: Function = lambda shape: shape) -> Layer:
    return lambda rng, input_shape: (shape_rule(input_shape), ()), lambda params, inputs, **_: function(inputs)


def _result_shape(function: Function, shape: Sequence[int], batch_axis: int = 0) -> tuple[int, ...]:
    """The size of the batch is often given as -1."""
    example = ShapeDtypeStruct([*shape[:batch_axis], 1, *shape[batch_axis + 1 :]], jnp.float32)
    return eval_shape(function, example).shape


def Dense(out_dim: int, W_init: Any = None, b_init: Any = None) -> Layer:
    def init(rng: Any, input_shape: Sequence[int]) -> Any:
        first, second = random.split(rng)
        weight = (W_init or glorot_normal())(first, (input_shape[-1], out_dim))
        return (*input_shape[:-1], out_dim), (weight, (b_init or normal())(second, (out_dim,)))

    return init, lambda params, inputs, **_: jnp.dot(inputs, params[0]) + params[1]


def _convolution(
    convolve: Function,
    dimension_numbers: tuple[str, str, str],
    out_chan: int,
    filter_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: Any = "VALID",
    W_init: Any = None,
    b_init: Any = None,
) -> Layer:
    given, kernel, result = dimension_numbers

    def product(x: Any, weight: Any) -> Any:
        return convolve(x, weight, strides or (1,) * len(filter_shape), padding, dimension_numbers=dimension_numbers)

    def init(rng: Any, input_shape: Sequence[int]) -> Any:
        channels, sizes = {"O": out_chan, "I": input_shape[given.index("C")]}, iter(filter_shape)
        first, second = random.split(rng)
        weight = (W_init or glorot_normal(kernel.index("I"), kernel.index("O")))(
            first, [channels[axis] if axis in channels else next(sizes) for axis in kernel]
        )
        bias = (b_init or normal(1e-6))(second, tuple(out_chan if axis == "C" else 1 for axis in result))
        shape = list(_result_shape(lambda x: product(x, weight), input_shape, given.index("N")))
        shape[result.index("N")] = input_shape[given.index("N")]
        return tuple(shape), (weight, bias)

    return init, lambda params, inputs, **_: product(inputs, params[0]) + params[1]


GeneralConv = functools.partial(_convolution, lax.conv_general_dilated)
GeneralConvTranspose = functools.partial(_convolution, lax.conv_transpose)
Conv = functools.partial(GeneralConv, ("NHWC", "HWIO", "NHWC"))
ConvTranspose = functools.partial(GeneralConvTranspose, ("NHWC", "HWIO", "NHWC"))
Conv1DTranspose = functools.partial(GeneralConvTranspose, ("NHC", "HIO", "NHC"))


def BatchNorm(
    axis: Any = (0, 1, 2),
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    beta_init: Function = zeros,
    gamma_init: Function = ones,
) -> Layer:
    axes = (axis,) if isinstance(axis, int) else tuple(axis)

    def init(rng: Any, input_shape: Sequence[int]) -> Any:
        shape, (first, second) = tuple(n for a, n in enumerate(input_shape) if a not in axes), random.split(rng)
        return input_shape, (beta_init(first, shape) if center else (), gamma_init(second, shape) if scale else ())

    def apply(params: Any, x: Any, **_: Any) -> Any:
        x = standardize(x, axes, epsilon=epsilon)
        x = x * jnp.expand_dims(params[1], axes) if scale else x
        return x + jnp.expand_dims(params[0], axes) if center else x

    return init, apply


def elementwise(fun: Function, **fun_kwargs: Any) -> Layer:
    return _stateless(functools.partial(fun, **fun_kwargs))


Tanh, Relu, Exp, Softplus, Sigmoid = map(elementwise, (jnp.tanh, relu, jnp.exp, softplus, sigmoid))
Elu, LeakyRelu, Selu, Gelu = map(elementwise, (elu, leaky_relu, selu, gelu))
LogSoftmax, Softmax = elementwise(log_softmax, axis=-1), elementwise(softmax, axis=-1)
Identity = _stateless(lambda x: x)
Flatten = _stateless(lambda x: jnp.reshape(x, (len(x), -1)), lambda shape: (shape[0], math.prod(shape[1:])))
FanInSum = _stateless(sum, lambda shapes: shapes[0])


def _pooling(combine: Function, identity: float, averages: bool = False) -> Callable[..., Layer]:
    def make(
        window_shape: Sequence[int], strides: Any = None, padding: str = "VALID", spec: str | None = None
    ) -> Layer:
        axes = spec or "N" + "H" * len(window_shape) + "C"

        def spread(sizes: Sequence[int]) -> list[int]:
            spatial = iter(sizes)
            return [1 if axis in "NC" else next(spatial) for axis in axes]

        window, steps = spread(window_shape), spread(strides or (1,) * len(window_shape))

        def pool(x: Any) -> Any:
            pooled = lax.reduce_window(x, identity, combine, window, steps, padding)
            return (
                pooled / lax.reduce_window(jnp.ones_like(x), 0.0, combine, window, steps, padding)
                if averages
                else pooled
            )

        def shape_rule(shape: Sequence[int]) -> tuple[int, ...]:
            found = _result_shape(pool, shape, axes.index("N"))
            return tuple(old if axis == "N" else new for axis, old, new in zip(axes, shape, found))

        return _stateless(pool, shape_rule)

    return make


MaxPool, SumPool, AvgPool = _pooling(lax.max, -math.inf), _pooling(lax.add, 0.0), _pooling(lax.add, 0.0, True)


def FanOut(num: int) -> Layer:
    return _stateless(lambda x: [x] * num, lambda shape: [shape] * num)


def FanInConcat(axis: int = -1) -> Layer:
    def shape_rule(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        joined = list(shapes[0])
        joined[axis] = sum(shape[axis] for shape in shapes)
        return tuple(joined)

    return _stateless(lambda xs: jnp.concatenate(xs, axis), shape_rule)


def Dropout(rate: float, mode: str = "train") -> Layer:
    """`rate` is the share that is kept."""

    def apply(params: Any, inputs: Any, rng: Any = None, **_: Any) -> Any:
        if rng is None:
            raise ValueError("Dropout needs a random key. Call apply_fun(params, inputs, rng=key).")
        return jnp.where(random.bernoulli(rng, rate, inputs.shape), inputs / rate, 0) if mode == "train" else inputs

    return Identity[0], apply


def _keys(rng: Any, count: int) -> Any:
    return [None] * count if rng is None else random.split(rng, count)


def serial(*layers: Layer) -> Layer:
    def init(rng: Any, input_shape: Any) -> Any:
        params = []
        for layer_init, _ in layers:
            rng, own = random.split(rng)
            input_shape, made = layer_init(own, input_shape)
            params.append(made)
        return input_shape, params

    def apply(params: Any, inputs: Any, rng: Any = None, **kwargs: Any) -> Any:
        for (_, layer), own, key in zip(layers, params, _keys(rng, len(layers))):
            inputs = layer(own, inputs, rng=key, **kwargs)
        return inputs

    return init, apply


def parallel(*layers: Layer) -> Layer:
    def init(rng: Any, input_shape: Any) -> Any:
        return zip(*[layer[0](key, shape) for layer, key, shape in zip(layers, _keys(rng, len(layers)), input_shape)])

    def apply(params: Any, inputs: Any, rng: Any = None, **kwargs: Any) -> Any:
        rows = zip(layers, params, inputs, _keys(rng, len(layers)))
        return [layer(own, x, rng=key, **kwargs) for (_, layer), own, x, key in rows]

    return init, apply


def shape_dependent(make_layer: Callable[[Any], Layer]) -> Layer:
    return (
        lambda rng, input_shape: make_layer(input_shape)[0](rng, input_shape),
        lambda params, inputs, **kwargs: make_layer(inputs.shape)[1](params, inputs, **kwargs),
    )
