"""The single operations of the sweep, each as a JAX, a PyTorch and, where there is one, a NumPy user would write it.

Every case is also a function of this module that returns ``(step, args)``, like the workloads of open_set.py.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from operator import matmul

import numpy as np


class Lazy:
    """A module that is imported at its first use, since a contender's Python may have no other contender."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        vars(self)[attribute] = getattr(importlib.import_module(self._name), attribute)
        return vars(self)[attribute]


jax, jnp, lax, torch, F = map(Lazy, ("jax", "jax.numpy", "jax.lax", "torch", "torch.nn.functional"))


@dataclass
class Case:
    inputs: list  # A shape stands for normal floats, and a number n for 100,000 indices below n.
    jax: Callable
    torch: Callable | None = None
    numpy: Callable | None = None
    dtype: str = "float32"
    random: bool = False  # Only Murni and JAX draw the same numbers.

    def arrays(self):
        """The inputs in NumPy, floats as float64 for the contender to convert."""
        rng = np.random.default_rng(0)
        return [rng.integers(0, x, 100_000) if isinstance(x, int) else rng.standard_normal(x) for x in self.inputs]

    def __call__(self):
        jax.config.update("jax_enable_x64", self.dtype == "float64")
        return self.jax, tuple(jnp.asarray(x, self.dtype if x.dtype.kind == "f" else "int32") for x in self.arrays())


def same(function, *inputs, dtype="float32"):
    """A case that all three write alike."""
    return Case(list(inputs), function, function, None if dtype == "bfloat16" else function, dtype)


def along(name, axis, shape=(2048, 1024)):
    def method(x):
        return getattr(x, name)(axis)

    in_torch = {"max": lambda x: x.amax(axis), "var": lambda x: x.var(axis, correction=0)}
    return Case([shape], method, in_torch.get(name, method), method)


def transposed(shape, *order):
    return Case(
        [shape],
        lambda x: x.transpose(order),
        lambda x: x.permute(order).contiguous(),
        lambda x: x.transpose(order).copy(),
    )


def with_gradients(name, inputs, result, in_jax, in_torch):
    """An operation, and the operation together with its gradients for every input."""

    def both_in_jax(cotangent, *xs):
        y, pull_back = jax.vjp(in_jax, *xs)
        return y, *pull_back(cotangent)

    def both_in_torch(cotangent, *xs):
        xs = [x.detach().requires_grad_() for x in xs]
        y = in_torch(*xs)
        return y, *torch.autograd.grad(y, xs, cotangent)

    return {name: Case(inputs, in_jax, in_torch), f"{name}_grad": Case([result, *inputs], both_in_jax, both_in_torch)}


def images(layout, channels, side, batch=16):
    return (batch, channels, side, side) if layout == "NCHW" else (batch, side, side, channels)


def channels_first(layout, function):
    """PyTorch takes NHWC data as a channels-last view."""
    return function if layout == "NCHW" else lambda x, *rest: function(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


def convolution(name, layout, n_in, n_out, side, width=3, stride=1, groups=1, up=1):
    pad, first = width // 2, layout == "NCHW"
    kernel = (n_out, n_in // groups, width, width) if first else (width, width, n_in // groups, n_out)
    numbers = (layout, "OIHW" if first else "HWIO", layout)

    def in_jax(x, w):
        return lax.conv_general_dilated(x, w, (stride,) * 2, [(pad, pad + up - 1)] * 2, (up, up), None, numbers, groups)

    def in_torch(x, w):
        w = w if first else w.permute(3, 2, 0, 1)
        if up > 1:
            return F.conv_transpose2d(x, w.transpose(0, 1).flip(2, 3), None, up, pad, up - 1)
        return F.conv2d(x, w, None, stride, pad, 1, groups)

    inputs, result = [images(layout, n_in, side), kernel], images(layout, n_out, side * up // stride)
    return with_gradients(f"{name}_{layout.lower()}", inputs, result, in_jax, channels_first(layout, in_torch))


def pooling(kind, layout):
    window = (1, 1, 2, 2) if layout == "NCHW" else (1, 2, 2, 1)

    def in_jax(x):
        if kind == "max":
            return lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID")
        return lax.reduce_window(x, 0.0, lax.add, window, window, "VALID") / 4

    in_torch = channels_first(layout, lambda x: getattr(F, f"{kind}_pool2d")(x, 2))
    return with_gradients(
        f"{kind}_pool_{layout.lower()}", [images(layout, 32, 64)], images(layout, 32, 32), in_jax, in_torch
    )


def add_at(x, i, updates):
    x = x.copy()
    np.add.at(x, i, updates)
    return x


def draw(name, in_torch, in_numpy, count=1_000_000):
    generator = np.random.default_rng(0)
    return Case(
        [2**30],
        lambda seeds: getattr(jax.random, name)(jax.random.key(seeds[0]), (count,)),
        lambda _: getattr(torch, in_torch)(count),
        lambda _: getattr(generator, in_numpy)(count, np.float32),
        random=True,
    )


def solves(size, steps=200):
    """Each step solves a system that depends on the last one's answer."""

    def advance(xp, a, x):
        return xp.linalg.solve(a + xp.diag(4 * size + x), x + 1)

    def loop(xp, matrices, x):
        for a in matrices:
            x = advance(xp, a, x)
        return x

    return Case(
        [(steps, size, size), (size,)],
        lambda m, x: lax.scan(lambda x, a: (advance(jnp, a, x), None), x, m)[0],
        lambda m, x: loop(torch, m, x),
        lambda m, x: loop(np, m, x),
    )


SQUARE = (1024, 1024)
CASES = {
    "dot_256": same(matmul, (256, 256), (256, 256)),
    "dot_1024": same(matmul, SQUARE, SQUARE),
    "dot_1024_tn": same(lambda a, b: a.T @ b, SQUARE, SQUARE),
    "dot_1024_nt": same(lambda a, b: a @ b.T, SQUARE, SQUARE),
    "dot_1024_tt": same(lambda a, b: a.T @ b.T, SQUARE, SQUARE),
    "dot_odd": same(matmul, (1000, 999), (999, 1001)),
    "dot_few_rows": same(matmul, (8, 2048), (2048, 2048)),
    "dot_few_columns": same(matmul, (4096, 1024), (1024, 8)),
    "dot_short_sum": same(matmul, (2048, 8), (8, 1024)),
    "dot_long_sum": same(matmul, (32, 65536), (65536, 32)),
    "dot_matrix_vector": same(matmul, (2048, 2048), (2048,)),
    "dot_vector_matrix": same(matmul, (2048,), (2048, 2048)),
    "dot_batched_4": same(matmul, (20000, 4, 4), (20000, 4, 4)),
    "dot_batched_16": same(matmul, (2048, 16, 16), (2048, 16, 16)),
    "dot_batched_64": same(matmul, (128, 64, 64), (128, 64, 64)),
    "dot_float64": same(matmul, (512, 512), (512, 512), dtype="float64"),
    "dot_bfloat16": same(matmul, (256, 256), (256, 256), dtype="bfloat16"),
    **convolution("conv", "NCHW", 32, 64, 28),
    **convolution("conv", "NHWC", 32, 64, 28),
    **convolution("conv_1x1", "NCHW", 128, 128, 28, width=1),
    **convolution("conv_strided", "NHWC", 32, 64, 56, stride=2),
    **convolution("conv_depthwise", "NCHW", 32, 32, 28, groups=32),
    **convolution("conv_depthwise", "NHWC", 32, 32, 28, groups=32),
    **convolution("conv_transposed", "NCHW", 64, 32, 14, up=2),
    **pooling("max", "NCHW"),
    **pooling("max", "NHWC"),
    **pooling("avg", "NHWC"),
    "sum_all": same(lambda x: x.sum(), (2048, 2048)),
    **{f"{name}_{axis}": along(name, axis) for name in ("sum", "max", "argmax", "var", "cumsum") for axis in (0, 1)},
    "sum_middle": along("sum", 1, (128, 128, 128)),
    "sum_short_rows": along("sum", 1, (500_000, 3)),
    "cumsum_vector": along("cumsum", 0, (1_000_000,)),
    "transpose_1024": transposed(SQUARE, 1, 0),
    "transpose_odd": transposed((1000, 1501), 1, 0),
    "transpose_to_nhwc": transposed((16, 64, 32, 32), 0, 2, 3, 1),
    "transpose_heads": transposed((16, 256, 8, 64), 0, 2, 1, 3),
    "gather_rows": Case(
        [(10_000, 32), 10_000], lambda x, i: x[i], lambda x, i: x.index_select(0, i), lambda x, i: x.take(i, 0)
    ),
    "gather_elements": same(lambda x, i: x[i], (1_000_000,), 1_000_000),
    "scatter_add_rows": Case(
        [(10_000, 32), 10_000, (100_000, 32)], lambda x, i, u: x.at[i].add(u), lambda x, i, u: x.index_add(0, i, u)
    ),
    "scatter_add_elements": Case(
        [(100_000,), 100_000, (100_000,)], lambda x, i, u: x.at[i].add(u), lambda x, i, u: x.index_add(0, i, u), add_at
    ),
    "sort_vector": Case([(100_000,)], lambda x: jnp.sort(x), lambda x: x.sort()[0], np.sort),
    "sort_rows": Case([(512, 256)], lambda x: jnp.sort(x), lambda x: x.sort()[0], np.sort),
    "argsort_vector": Case(
        [(100_000,)], lambda x: jnp.argsort(x), lambda x: x.argsort(stable=True), lambda x: x.argsort(stable=True)
    ),
    "top_k_rows": Case([(256, 4096)], lambda x: lax.top_k(x, 8), lambda x: x.topk(8)),
    "top_k_vector": Case([(500_000,)], lambda x: lax.top_k(x, 50), lambda x: x.topk(50)),
    "random_uniform": draw("uniform", "rand", "random"),
    "random_normal": draw("normal", "randn", "standard_normal"),
    "solves_4": solves(4),
    "solves_16": solves(16),
}
globals().update(CASES)
