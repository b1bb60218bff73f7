"""Random programs on several arrays of one shape, so that every buffer could take the place of any other.

The arithmetic is in uint32, which wraps and so is exact in any order. MURNI_SEEDS=FIRST:LAST runs other seeds.
"""

import os
import random

import numpy as np
import pytest
from compiler.harness import array, assert_close, eagerly

import murni
import murni.numpy as mnp
from murni import lax

STEPS = [
    lambda x, y, i: x,
    lambda x, y, i: x * 3 + y,
    lambda x, y, i: x // 7 - y % 13 + mnp.uint32(i),
    lambda x, y, i: x.T.reshape(x.shape),
    lambda x, y, i: x[::-1] ^ y,
    lambda x, y, i: x - y.sum(0),
    lambda x, y, i: x + y.max(1, keepdims=True),
    lambda x, y, i: x + y.sum(),
    lambda x, y, i: x + y[i],
    lambda x, y, i: x.at[i].set(y[i + 1]),
    lambda x, y, i: x.at[:, i].add(y[::-1, 0]),
    lambda x, y, i: x.at[y[:, 0] % len(x)].add(y),
    lambda x, y, i: x.at[1:-1].set(y[2:] + y[:-2]),
    lambda x, y, i: x[y[:, 0] % len(x)],
    lambda x, y, i: mnp.concatenate([x[:4] + 1, y[:-4]]),
    lambda x, y, i: mnp.concatenate([x[:, 1:], y[:, :1]], 1),
    lambda x, y, i: mnp.cumsum(x, 0) + mnp.cumsum(y, 1),
    lambda x, y, i: x + y[:, :6] @ x[:6],
    lambda x, y, i: x + (x @ y[:5].T).sum(1, keepdims=True),
    lambda x, y, i: x.reshape(4, -1).T.reshape(x.shape),
    lambda x, y, i: mnp.broadcast_to(x[0, i], x.shape),
    lambda x, y, i: x + mnp.zeros_like(x).at[i].set(y[i - 1]).at[i + 2].add(x[i]),
    lambda x, y, i: (
        mnp.zeros_like(x).at[y[:3, 0] % len(x)].add(x[:3])
        + mnp.pad(y[:1, :2], ((2, len(x) - 3), (x.shape[1] - 3, 1)))
        + y
    ),
    lambda x, y, i: x.at[i].set(1).at[0].add(x[i + 1]) + x[i],
    lambda x, y, i: mnp.where(y[0, 0] % 2, x.at[i].set(y[1]).at[2, i].set(5), x),
    lambda x, y, i: mnp.where(y % 3, x, x.at[y[0, :1] % len(x)].add(y[:1])),
    lambda x, y, i: mnp.roll(x, (2, -1), (0, 1)) + mnp.roll(y * y, -1, 0),
    lambda x, y, i: mnp.stack([x[:, q] - y[:, 0] for q in range(-1, 6)], -1).take(mnp.arange(x.shape[1]) % 7, 1),
    lambda x, y, i: lax.scan(lambda h, column: (h + column,) * 2, x[:, 0], y.T)[1].T,
]


def block(seed, depth, outer, state, i):
    """As many new arrays as `state` has, made from those and from `outer`."""
    rng, values = random.Random(seed), [*outer, *state]

    def pick():
        return rng.choice(values[-4:] if rng.random() < 0.8 else values)

    for _ in range(rng.randint(1, 5)):
        if depth == 3 or rng.random() < 0.65:
            values.append(rng.choice(STEPS)(pick(), pick(), i))
        else:
            values += control(rng, depth + 1, list(values), [pick() for _ in range(rng.randint(1, 3))], i)
    return [pick() for _ in state]


def control(rng, depth, outer, state, i):
    seed, kind, count = rng.random(), rng.randrange(4), rng.choice((2, 3))

    def body(i, state, salt=0):
        return block(seed + salt, depth, outer, state, i)

    if kind == 0:
        return lax.fori_loop(0, count, body, state)
    if kind == 1:
        return lax.fori_loop(0, (i + count) % 4, body, state)
    if kind == 2:
        return lax.cond((i + count) % 2 == 0, lambda s: body(i, s), lambda s: body(i, s, 1), state)
    state, stack = lax.scan(lambda s, i: (body(i, s), body(i, s, count % 2)[0]), state, mnp.arange(count), reverse=True)
    return [stack[0] + stack[-1], *state]


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("MURNI_SEEDS", "0:18").split(":"))))
def test_compiled_equals_eager(seed):
    def program(x, y, z, i):
        return block(seed, 0, [], block(-seed - 1, 0, [], [x, y, z], i), i)

    shape, rng = [(8, 8), (20, 20), (260, 260), (384, 384), (36, 7), (1000, 9)][seed % 6], np.random.default_rng(seed)
    arguments = [*(array(rng.integers(0, 199, shape, np.uint32)) for _ in "xyz"), mnp.int32(1)]
    expected = [np.array(x) for x in eagerly(program, *arguments)]
    assert_close(murni.jit(program, donate_argnums=range(seed % 5))(*arguments), expected)
