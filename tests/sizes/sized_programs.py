"""Random programs whose sizes are named or depend on data. No choice depends on a size, so eager mode runs the same."""

import math
import random

import numpy as np
from programs import ALL_DTYPES, Program, data

import murni.numpy as mnp
from murni import checkpoint, jit, lax
from murni.core import dtypes
from murni.core.array import from_numpy
from murni.core.sizes import minimum
from murni.primitives import arithmetic as ar
from murni.primitives import elementwise as el
from murni.primitives import indexing, products, reductions, shapes, slicing
from murni.primitives import transcendental as tr


class SizedProgram(Program):
    """`masks` says whether it also selects by them. `large` ones are tiled and threaded."""

    def __init__(self, seed, smooth=False, large=False, masks=False):
        super().__init__(seed, smooth)
        self.large, self.masks = large, masks
        choose = self.random.choice
        main = dtypes.float64 if smooth else choose(ALL_DTYPES + [dtypes.float32] * 20)
        width = choose((24, 64, 100) if large else (1, 2, 3, 5, 17))
        first = choose([("n",), ("n", width), (width, "n"), ("b", "n"), ("b", "n", width), ("b", width, "n")])
        second = choose([("n",), ("b", 3), ("n + 2",), ("2*b", "n"), ("n", "n"), (4,)])
        self.specs = [first, first, second, (choose(["b", "n"]),), ("b", "n")]
        self.dtypes = [main, main, main, dtypes.int32, dtypes.int32]
        self.shapes = tuple(", ".join(map(str, spec)) for spec in self.specs)

    def sizes(self, number):
        choose = random.Random(f"sizes {self.seed} {number}").choice
        return {"b": choose((5, 9, 16) if self.large else (1, 2, 3, 4)), "n": choose(_LENGTHS[self.large])}

    def arguments(self, number=0, draw=0):
        rng, sizes = np.random.default_rng([self.seed, number, draw]), self.sizes(number)
        real = [[eval(str(size), {}, sizes) for size in spec] for spec in self.specs]
        return [from_numpy(data(rng, shape, dtype, self.smooth), dtype) for shape, dtype in zip(real, self.dtypes)]

    def __call__(self, *arguments):
        self.named = arguments[-1].shape
        return super().__call__(*arguments)

    def steps(self, depth):
        return super().steps(depth) + [self.number] + [self.select] * 3 * self.masks

    def extend(self, values, count, depth):
        steps, wanted = self.steps(depth), len(values) + count
        while len(values) < wanted:
            self.values, self.depth, self.used = values, depth, []
            used, result = self.used, self.random.choice(steps)(self.pick())
            if result is not None and result.ndim <= 4:
                values.append(self.round(result) if any(map(self.is_rounded, used)) else result)
        return values

    def size(self):
        return self.random.choice((1, 2, 3))

    def like(self, shape, dtype):
        x = self.pick()
        if self.is_rounded(x) and not (dtypes.is_inexact(dtype) and x.itemsize >= dtype.itemsize):
            x = shapes.iota(dtypes.int32, (3,), 0)
        flat = slicing.pad_axis(shapes.reshape(el.convert(x, dtype), (x.size,)), 1, 0, 0, 1)
        places = ar.rem(shapes.iota(dtypes.int32, (math.prod(shape),), 0), flat.size)
        return shapes.reshape(indexing.gather(flat, [places], [0]), shape)

    def binary(self, x):
        if self.random.random() < 0.5 or x.dtype == dtypes.bool_:
            return super().binary(x)
        return self.round(self.random.choice([ar.add, ar.mul])(x, shapes.reverse(x, range(x.ndim))))

    def number(self, x):
        return self.round(ar.add(x, x.size % 5)) if x.dtype != dtypes.bool_ else None

    def view(self, x):
        choice, axis = self.random.randrange(6), self.random.randrange(x.ndim or 1)
        if choice == 0:
            return shapes.transpose(x, self.random.sample(range(x.ndim), x.ndim))
        if choice == 1 or not x.ndim:
            size = self.size() if x.ndim else self.random.choice(self.named)
            return shapes.broadcast(
                x, (*x.shape[:axis], size, *x.shape[axis:]), [a + (a >= axis) for a in range(x.ndim)]
            )
        if choice == 2:
            return shapes.reverse(x, [axis])
        if choice == 3:
            return slicing.window(x, axis, self.size(), self.random.choice((1, 2)), self.random.choice((1, 2)))
        if choice == 4:
            return shapes.reshape(x, self.random.sample(x.shape, x.ndim))
        return shapes.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))

    def cut(self, x):
        choose = self.random.choice
        if self.random.random() < 0.6:
            ends = [(choose((None, None, 1, -2, size // 2)), choose((None, None, -1, 3))) for size in x.shape]
            return x[tuple(slice(*own, choose((1, 1, 1, 2, -1, -3))) for own in ends)]
        widths = [(choose((0, 1, 2, size % 3)), choose((0, 0, 2, -size % 4)), choose((0, 0, 1))) for size in x.shape]
        return slicing.pad(x, self.like((), x.dtype), widths)

    def join(self, x):
        if not x.ndim:
            return None
        axis = self.axis(x)
        other = self.like((*x.shape[:axis], self.random.choice((1, 2, *self.named)), *x.shape[axis + 1 :]), x.dtype)
        return slicing.concatenate(self.random.choice([[x, other], [other, x], [other, x, other]]), axis)

    def reduce(self, x):
        if not x.ndim:
            return None
        options = {"b": ["and", "or", "xor"], "c": ["sum"], "f": ["sum", "sum"] + ["max", "min"] * (not self.smooth)}
        name = self.random.choice(options.get(dtypes.kind(x.dtype), ["sum", "prod", "max", "min", "and", "or"]))
        if name in ("sum", "max", "min") and self.random.random() < 0.25:
            return self.round(reductions.cumulative(x, name, self.axis(x), self.random.random() < 0.5))
        axes = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
        result = reductions.reduce(x, name, axes)
        result = ar.clamp(result, -9, 9) if name in ("max", "min") and dtypes.kind(x.dtype) == "f" else result
        if self.random.random() < 0.4 and x.dtype != dtypes.bool_:
            result, self.cancels = ar.sub(x, reductions.restore_axes(result, x.shape, axes)), True
        return self.round(result)

    def product(self, x):
        if x.dtype == dtypes.bool_:
            return None
        roles = [self.random.choice("bffss") for _ in x.shape]
        sizes = dict(enumerate(x.shape)) | {10 + n: self.size() for n in range(self.random.choice((0, 1, 1)))}
        right = [label for label in sizes if label >= 10 or roles[label] != "f"]
        result = [label for label in sizes if label >= 10 or roles[label] != "s"]
        for labels in (right, result):
            self.random.shuffle(labels)
        y = self.like([sizes[label] for label in right], x.dtype)
        found = products.dot(x, y, range(x.ndim), right, result)
        return self.round(tr.asinh(found) if dtypes.kind(x.dtype) == "f" else found)

    def convolve(self, x):
        if not 1 <= x.ndim <= 3 or x.dtype == dtypes.bool_:
            return None
        x, choose = shapes.reshape(x, (1,) * (1 + (x.ndim == 1)) + (*x.shape, 1)), self.random.choice
        space = range(x.ndim - 3)
        kernel = self.like((1, *(self.size() for _ in space), 1, choose((1, 3))), x.dtype)
        geometry = [
            (choose((1, 2)), choose((0, 1, x.shape[2] % 2)), 2, choose((1, 1, 2)), choose((1, 2))) for _ in space
        ]
        found = products.conv(x, kernel, geometry)
        return self.round(shapes.reshape(found, found.shape[1:]))

    def order(self, x):
        if not x.ndim:
            return None
        keys, last = el.convert(self.positions(x.shape), self.random.choice([dtypes.uint32, dtypes.uint64])), x.ndim - 1
        if not self.smooth and self.random.random() < 0.3:
            return reductions.sort(keys)
        count = self.random.choice((x.shape[last], x.shape[last] // 2, minimum(x.shape[last], 2)))
        return reductions.take_along(x, reductions.argsort(keys, count), last)

    def places(self, x):
        axes = self.random.sample(range(x.ndim), self.random.randint(1, min(x.ndim, 2)))
        grid = self.random.choice([(), (3,), self.named[:1]])
        return [self.positions(grid) for _ in axes], axes

    def index(self, x):
        if not x.ndim:
            return None
        x = slicing.pad(x, 1, [(0, 1, 0)] * x.ndim)
        if self.random.random() < 0.5:
            return indexing.gather(x, *self.places(x))
        sizes = [self.random.choice((1, size, (size + 1) // 2)) for size in x.shape]
        return indexing.dynamic_slice(x, [self.positions(()) for _ in x.shape], sizes)

    def update(self, x):
        if not x.ndim:
            return None
        if self.random.random() < 0.5:
            block = self.like([self.random.choice((minimum(size, 1), size, size // 2)) for size in x.shape], x.dtype)
            return indexing.dynamic_update_slice(x, block, [self.positions(()) for _ in x.shape])
        indices, axes = self.places(x)
        shape = (*indices[0].shape, *(size for axis, size in enumerate(x.shape) if axis not in axes))
        combine = self.random.choice(["set", "max" if x.dtype == dtypes.bool_ else "add"])
        return self.round(indexing.scatter(x, self.like(shape, x.dtype), indices, axes, combine))

    def select(self, x):
        if not x.ndim:
            return None
        choice, bound = self.random.randrange(4), self.random.choice((-9, 0, 2, 5))
        if choice == 0:
            return x[self.positions(x.shape[: self.random.randint(1, x.ndim)]) < bound]
        if choice == 1:
            return mnp.compress(self.positions(x.shape[-1:]) < bound, x, x.ndim - 1)
        cut = self.positions(())
        return x[:cut] if choice == 2 else x[..., cut :: self.random.choice((1, -2))]

    def control(self, x):
        outer, depth, seed = self.values, self.depth, self.random.random()
        state, counter = [x, self.like(x.shape, x.dtype)], self.positions(())
        choice, backward = self.random.randrange(5), self.random.random() < 0.5
        sequence = self.like((self.random.choice((2, self.named[0], self.named[0] - 1)), 3), x.dtype)

        def own(y):
            return self.round(el.select(True, y, y))

        def body(salt, *given):
            saved, self.random = (self.random, dict(self.rounded)), random.Random(f"{seed} {salt}")
            values = self.extend([*outer, *map(own, given)], self.random.randint(1, 3), depth + 2)
            self.values, self.used = values[len(outer) :], []
            results = [self.like(x.shape, x.dtype) for _ in range(2)] + [self.like((2,), x.dtype)]
            self.random, self.rounded = saved
            return [tr.tanh(y) for y in results] if dtypes.kind(x.dtype) == "f" else results

        def scan_step(carry, row):
            *carry, y = body(backward, *carry, row)
            return carry, y

        if choice <= 1:
            carry, ys = lax.scan(scan_step, state, sequence, reverse=backward)
            return own([carry[0], ys][choice])
        if choice == 2:
            return own(lax.fori_loop(0, ar.min_(counter, 3), lambda i, s: body(backward, *s, i)[:2], state)[1])
        if choice == 3:
            return own(lax.switch(counter, [lambda *s, n=n: body(n, *s)[0] for n in range(2)], *state))
        return own((checkpoint if backward else jit)(lambda *s: body(0, *s)[0])(*state))


_LENGTHS = {False: (1, 2, 3, 4, 5, 7, 11, 16), True: (17, 31, 33, 50, 64)}
