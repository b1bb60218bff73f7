"""Random programs over the primitives. A seed fixes the program, whatever values or transformations it then meets."""

import math
import random

import numpy as np

from murni import checkpoint, jit, lax
from murni.core import dtypes
from murni.core.array import Concrete, from_numpy
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as el
from murni.primitives import indexing, products, reductions, shapes, slicing
from murni.primitives import transcendental as tr

ALL_DTYPES = [dtype for dtype in dtypes.KINDS if dtype != dtypes.key and dtype not in dtypes.SMALL]
SMALL_SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 7, 8, 12, 16, 17, 33)
LARGE_SIZES = (1, 3, 8, 24, 63, 64, 100, 129, 256, 257, 1000)


def data(rng, shape, dtype, smooth=False):
    """Quarters between -2 and 2 keep short computations exact; `smooth` values have no ties instead."""
    kind = dtypes.kind(dtype)
    if kind == "c":
        return np.asarray(data(rng, shape, dtypes.float64) + 1j * data(rng, shape, dtypes.float64), dtype)
    if kind == "f":
        return np.asarray(rng.uniform(-1, 1, shape) if smooth else rng.integers(-8, 9, shape) / 4, dtype)
    return np.asarray(rng.integers(0, 2, shape) if kind == "b" else rng.integers(-4, 9, shape)).astype(dtype)


class Program:
    """`smooth` programs are differentiable and in float64. `large` ones have arrays that are tiled and threaded."""

    def __init__(self, seed, smooth=False, large=False):
        self.seed, self.smooth, self.large = seed, smooth, large
        self.rounds_halves = self.overflows = self.cancels = False
        self.limit = 300_000 if large else 3000
        self.random = random.Random(seed)
        main = dtypes.float64 if smooth else self.random.choice(ALL_DTYPES + [dtypes.float32] * 10)
        shape = self.shape()
        self.types = [(shape, main), (shape, main), (self.shape(), main), (self.shape()[:1], dtypes.int32)]

    def arguments(self, number=0):
        rng = np.random.default_rng([self.seed, number])
        return [from_numpy(data(rng, shape, dtype, self.smooth), dtype) for shape, dtype in self.types]

    def __call__(self, *arguments):
        self.random, self.rounded = random.Random(f"body {self.seed}"), {}
        values = self.extend(list(arguments), self.random.randint(3, 14), depth=0)
        return [values[-1], *self.random.sample(values, 3)]

    def size(self):
        return self.random.choice(LARGE_SIZES if self.large else SMALL_SIZES)

    def shape(self):
        while True:
            shape = tuple(self.size() for _ in range(self.random.choice((0, 1, 2, 2, 2, 3, 3, 4))))
            if self.large * self.limit / 30 <= math.prod(shape) <= self.limit:
                return shape

    def steps(self, depth):
        steps = [self.unary, self.binary, self.binary, self.choose, self.view, self.view, self.cut, self.join]
        steps += [self.reduce, self.reduce, self.product, self.index, self.update, self.cast, self.convolve, self.order]
        return steps + [self.control] * 2 * (depth < 2)

    def extend(self, values, count, depth):
        steps, wanted = self.steps(depth), len(values) + count
        while len(values) < wanted:
            self.values, self.depth, self.used = values, depth, []
            used, result = self.used, self.random.choice(steps)(self.pick())
            if result is not None and result.size <= self.limit and result.ndim <= 5:
                values.append(self.round(result) if any(map(self.is_rounded, used)) else result)
        return values

    def round(self, x):
        """Note that `x` may differ in its last bits between back ends, so that nothing discontinuous is made of it."""
        if dtypes.is_inexact(x.dtype):
            self.rounded[id(x)] = x
            self.rounds_halves |= x.dtype in dtypes.HALVES
        return x

    def is_rounded(self, x):
        return id(x) in self.rounded

    def pick(self, test=lambda x: True):
        fitting = [x for x in self.values if test(x)]
        self.used.append(self.random.choice(fitting[-3:] if self.random.random() < 0.6 else fitting))
        return self.used[-1]

    def like(self, shape, dtype):
        """Some earlier value, bent to this type."""
        x = self.pick(lambda x: True)
        if (self.is_rounded(x) and not (dtypes.is_inexact(dtype) and x.itemsize >= dtype.itemsize)) or not x.size:
            x = shapes.iota(dtypes.int32, (3,), 0)
        x, count = el.convert(x, dtype), math.prod(shape)
        if x.shape == tuple(shape) or (x.ndim and x.shape == tuple(shape[-x.ndim :])):
            return shapes.broadcast_to(x, shape)
        repeats = -(-count // x.size) or 1
        flat = shapes.reshape(shapes.broadcast_to(x, (repeats, *x.shape)), (repeats * x.size,))
        return shapes.reshape(slicing.slice_axis(flat, 0, 0, count), shape)

    def positions(self, shape):
        x = self.pick(lambda x: x.dtype == dtypes.int32)
        saved, self.values = self.values, [x]
        result, self.values = self.like(shape, dtypes.int32), saved
        return result

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def unary(self, x):
        kind = dtypes.kind(x.dtype)
        if kind in "biu":
            return self.random.choice(
                [el.not_] + [ar.neg, ar.abs_, ar.sign, ar.clz, ar.population_count] * (kind != "b")
            )(x)
        if kind == "c":
            return self.random.choice([el.real, el.imag, el.conj, ar.neg])(x)
        if not self.smooth and not self.is_rounded(x) and self.random.random() < 0.4:
            return self.random.choice([ar.floor, ar.ceil, ar.round_, ar.sign, ar.abs_])(x)
        bounded = [tr.tanh, tr.logistic, tr.atan, tr.erf, tr.asinh]
        of_bounded = [tr.exp, tr.expm1, tr.sin, tr.cos, tr.sinh, tr.cosh, tr.tan, lambda x: ar.integer_pow(x, 3)]
        of_positive = [tr.log, tr.log1p, tr.sqrt, tr.rsqrt, tr.cbrt, lambda x: ar.div(1, x), lambda x: tr.pow_(x, 1.5)]
        function = self.random.choice(bounded + of_bounded + of_positive)
        return self.round(function(x if function in bounded else ar.add(tr.tanh(x), 2 * (function in of_positive))))

    def binary(self, x):
        kind = dtypes.kind(x.dtype)
        shape = [size if self.random.random() < 0.8 else 1 for size in x.shape][self.random.choice((0, 0, 0, 1)) :]
        y = self.like(shape, x.dtype) if kind == "b" or self.random.random() < 0.85 else 2
        options = [ar.add, ar.sub, ar.mul] * (kind != "b") + [ar.max_, ar.min_] * (kind != "c" and not self.smooth)
        options += [el.and_, el.or_, el.xor] * (kind in "biu")
        options += [ar.div, ar.rem, ar.shift_left, ar.shift_right_logical, ar.shift_right_arithmetic] * (kind in "iu")
        if not self.smooth and not any(map(self.is_rounded, self.used)):
            options += [el.eq, el.ne] + [el.lt, el.le] * (kind != "c")
        function = self.random.choice(options)
        result = function(x, y) if self.random.random() < 0.5 else function(y, x)
        return self.round(result) if function is ar.mul or x.itemsize == 2 else result

    def choose(self, x):
        predicate = el.lt(self.positions(x.shape[self.random.choice((0, 1)) :]), 3)
        return el.where(predicate, x, self.like(x.shape, x.dtype))

    def cast(self, x):
        if self.smooth or self.is_rounded(x):
            return None
        return el.convert(x, self.random.choice(ALL_DTYPES))

    def view(self, x):
        choice = self.random.randrange(5)
        if choice == 0:
            return shapes.transpose(x, self.random.sample(range(x.ndim), x.ndim))
        if choice == 1:
            axis = self.random.randint(0, x.ndim)
            return shapes.broadcast(
                x, (*x.shape[:axis], self.size(), *x.shape[axis:]), [a + (a >= axis) for a in range(x.ndim)]
            )
        if choice == 2 and x.ndim:
            return shapes.reverse(x, [self.axis(x)])
        if choice == 3 and x.ndim:
            return slicing.window(
                x, self.axis(x), *(self.random.choice(sizes) for sizes in ((1, 2, 3, 9), (1, 2), (1, 2)))
            )
        shape, left = [], x.size
        while left > 1 and len(shape) < 2 and self.random.random() < 0.7:
            shape.append(self.random.choice([n for n in range(1, min(left, 300) + 1) if left % n == 0]))
            left //= shape[-1]
        return shapes.reshape(x, self.random.sample([*shape, left], len(shape) + 1))

    def cut(self, x):
        if self.random.random() < 0.5:
            starts = [self.random.randint(0, min(size, 2)) for size in x.shape]
            limits = [self.random.randint(max(start, size - 2), size) for start, size in zip(starts, x.shape)]
            return slicing.slice_(x, starts, limits, [self.random.choice((1, 1, 1, 2, 3, 5)) for _ in x.shape])
        widths = [
            [self.random.randint(-(size > 1), 2) for _ in "ab"] + [self.random.choice((0, 0, 1))] for size in x.shape
        ]
        return slicing.pad(x, self.like((), x.dtype), widths)

    def join(self, x):
        if not x.ndim:
            return None
        axis = self.axis(x)
        if self.random.random() < 0.4:
            cut = self.random.randint(0, x.shape[axis])
            ends = slicing.slice_axis(x, axis, cut, x.shape[axis]), slicing.slice_axis(x, axis, 0, cut)
            return slicing.concatenate(self.random.choice([ends, [ends[0], x, ends[1]]]), axis)
        other = self.like((*x.shape[:axis], self.size(), *x.shape[axis + 1 :]), x.dtype)
        return slicing.concatenate(self.random.choice([[x, other], [other, x, x]]), axis)

    def reduce(self, x):
        kind = dtypes.kind(x.dtype)
        if not x.ndim:
            return None
        options = {"b": ["and", "or", "xor", "max"], "c": ["sum"], "f": ["sum", "sum"] + ["max", "min"] * (x.size > 0)}
        name = self.random.choice(options.get(kind, ["sum", "prod", "max", "min", "and", "or", "xor"]))
        if name in ("sum", "prod", "max", "min") and self.random.random() < 0.25:
            result = reductions.cumulative(x, name, self.axis(x), self.random.random() < 0.5)
        else:
            axes = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
            result = reductions.reduce(x, name, axes)
            if self.random.random() < 0.4 and kind != "b":
                result = ar.sub(x, reductions.restore_axes(result, x.shape, axes))
                self.cancels |= name == "sum" and x.dtype == dtypes.float32
        return self.round(result)

    def product(self, x):
        if x.dtype == dtypes.bool_:
            return None
        roles = [self.random.choice("bffss") for _ in x.shape]
        sizes = dict(enumerate(x.shape)) | {10 + n: self.size() for n in range(self.random.choice((0, 1, 1, 1, 2)))}
        right = [label for label in sizes if label >= 10 or roles[label] != "f"]
        result = [label for label in sizes if label >= 10 or roles[label] != "s"]
        if (
            math.prod(sizes.values()) > 300 * self.limit
            or max(math.prod(map(sizes.get, part)) for part in (right, result)) > self.limit
        ):
            return None
        for labels in (right, result):
            if self.random.random() < 0.5:
                self.random.shuffle(labels)
        y = self.like([sizes[label] for label in right], x.dtype)
        if x.dtype == dtypes.float32 and all(type(operand) is Concrete for operand in (x, y)):
            largest = math.prod(float(np.abs(operand.buffer).max(initial=0)) for operand in (x, y))
            self.overflows |= float(np.finfo(np.float32).max) < largest < math.inf
        return self.round(products.dot(x, y, range(x.ndim), right, result))

    def convolve(self, x):
        if not 1 <= x.ndim <= 4 or x.dtype == dtypes.bool_ or x.shape[-1] > 64:
            return None
        x, choose = shapes.reshape(x, (1,) * max(4 - x.ndim, 1) + x.shape), self.random.choice
        space = range(x.ndim - 3)
        kernel = self.like((1, *(choose((1, 2, 3)) for _ in space), x.shape[-1], choose((1, 3, 16))), x.dtype)
        geometry = [
            (choose((1, 2)), choose((0, 1)), choose((0, 2)), choose((1, 1, 2)), choose((1, 1, 2))) for _ in space
        ]
        return self.round(products.conv(x, kernel, geometry))

    def order(self, x):
        if not x.ndim:
            return None
        axis, keys = (
            self.axis(x),
            el.convert(self.positions(x.shape), self.random.choice([dtypes.uint32, dtypes.uint64])),
        )
        if not self.smooth and self.random.random() < 0.3:
            return reductions.sort(keys)
        order = reductions.argsort(shapes.move_axis(keys, axis, x.ndim - 1), self.random.randint(0, x.shape[axis]))
        return reductions.take_along(x, shapes.move_axis(order, x.ndim - 1, axis), axis)

    def places(self, x):
        axes, grid = (
            self.random.sample(range(x.ndim), self.random.randint(1, min(x.ndim, 2))),
            self.random.choice([(), (5,), (2, 9), (40,)]),
        )
        return [self.positions(grid) for _ in axes], axes

    def index(self, x):
        if not x.ndim or not x.size:
            return None
        if self.random.random() < 0.5:
            return indexing.gather(x, *self.places(x))
        return indexing.dynamic_slice(
            x, [self.positions(()) for _ in x.shape], [self.random.randint(1, size) for size in x.shape]
        )

    def update(self, x):
        if not x.ndim or not x.size:
            return None
        if self.random.random() < 0.5:
            block = self.like([self.random.choice((1, size, max(size - 1, 1))) for size in x.shape], x.dtype)
            static = self.random.random() < 0.5
            return indexing.dynamic_update_slice(x, block, [1 if static else self.positions(()) for _ in x.shape])
        indices, axes = self.places(x)
        shape = indexing.gather_p.infer(x.type, *(index.type for index in indices), axes=tuple(axes)).shape
        if math.prod(shape) > self.limit:
            return None
        options = {"b": ["set", "max"], "c": ["set", "add"], "f": ["set", "add"] + ["max"] * (not self.smooth)}
        combine = self.random.choice(options.get(dtypes.kind(x.dtype), ["set", "add", "mul", "min"]))
        return self.round(indexing.scatter(x, self.like(shape, x.dtype), indices, axes, combine))

    def control(self, x):
        outer, depth, seed = self.values, self.depth, self.random.random()
        state, counter = [x, self.like(x.shape, x.dtype)], self.positions(())
        choice, length, backward = (
            self.random.randrange(5),
            self.random.choice((0, 1, 2, 3)),
            self.random.random() < 0.5,
        )
        sequence = self.like((length, 3), x.dtype)

        def own(y):
            """Eager control flow hands the very same objects on, and tracing does not."""
            return self.round(el.select(True, y, y))

        def body(salt, *given):
            """A body may be traced any number of times, so it draws from a stream of its own."""
            saved, self.random = (self.random, dict(self.rounded)), random.Random(f"{seed} {salt}")
            values = self.extend([*outer, *map(own, given)], self.random.randint(1, 4), depth + 1)
            self.values, self.used = values[len(outer) :], []
            results = [self.like(x.shape, x.dtype) for _ in range(3)]
            self.random, self.rounded = saved
            return [tr.tanh(y) for y in results] if dtypes.kind(x.dtype) == "f" and salt else results

        def scan_step(carry, row):
            *carry, y = body(backward, *carry, row)
            return carry, y

        if choice <= 1:
            carry, ys = lax.scan(scan_step, state, sequence, reverse=backward)
            return own([*carry, ys][length % 3])
        if choice == 2:
            return own(lax.fori_loop(0, ar.min_(counter, 3), lambda i, s: body(backward, *s, i)[:2], state)[1])
        if choice == 3:
            return own(lax.switch(counter, [lambda *s, n=n: body(n, *s)[0] for n in range(3)], *state))
        return own((checkpoint if backward else jit)(lambda *s: body(0, *s)[0])(*state))
