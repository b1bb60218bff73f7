"""Fields whose components a loop stores apart, and the partial and strided vectors that short axes leave."""

import numpy as np
import pytest
from compiler.harness import array, assert_close, eagerly, normal, run_for, runnable, translated

import murni
import murni.numpy as mnp
from murni import lax
from murni.compiler.cpu.ir import expr as ex
from murni.compiler.cpu.ir.nest import Nest
from murni.compiler.cpu.ir.nodes import Load
from murni.compiler.cpu.ir.program import Kernel, Loop


def stream(f):
    f = f.at[0].set(f[1])
    settled = f - 0.1 * (f - f.mean(-1, keepdims=True))
    return mnp.stack([mnp.roll(settled[..., q], q - 1, -1) for q in range(f.shape[-1])], -1)


def trade(f):
    def step(state, _):
        a, b = state
        return (b, a + 0.1 * b[..., ::-1] * b.sum(-1, keepdims=True)), (a, b[..., :2])

    return lax.scan(step, (0.1 * f, -0.1 * f), None, length=3)


def branch(f):
    def step(i, f):
        return lax.cond(i % 2, stream, lambda f: f.at[..., 1].add(f[..., 0]), f) / (
            1 + mnp.abs(f).max(-1, keepdims=True)
        )

    return lax.fori_loop(0, 3, step, f)


def nest(f):
    def step(state):
        i, f = state
        flat = lax.fori_loop(0, 2, lambda _, f: stream(f), f).reshape(-1)
        return i + 1, mnp.sort(flat[::-1].reshape(f.shape), -1) - f[..., :1]

    return lax.while_loop(lambda state: state[0] < 2, step, (0, f))[1]


PROGRAMS = {
    "stream": lambda f: lax.fori_loop(0, 3, lambda _, f: stream(f), f),
    "gradient": murni.grad(lambda f: (lax.fori_loop(0, 3, lambda _, f: mnp.tanh(stream(f)), f) ** 2).sum()),
    "trade": trade,
    "branch": branch,
    "nest": nest,
}


@pytest.mark.parametrize("shape", [(37, 2), (3, 50, 9), (40, 300, 3)], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loop_over_a_field_equals_eager(name, shape):
    found = murni.jit(PROGRAMS[name], donate_argnums=0)(normal(*shape))
    assert_close(found, eagerly(PROGRAMS[name], normal(*shape)))


def test_vectors_follow_the_points_of_a_field_and_no_step_copies_it():
    translation = translated(PROGRAMS["stream"], normal(64, 100, 9))
    kernels = translation.steps(Kernel, translation.steps(Loop))
    for nest in (nest for kernel in kernels for nest in kernel.nests):
        assert any(axis.extent >= 100 and ex.stride(nest.outputs[0].offset, axis) == 1 for axis in nest.axes)
    moved = [k.tasks * n.points for k in kernels for n in k.nests if type(n.outputs[0].value) is Load and not n.serial]
    assert sum(moved) < 64 * 100 * 9


@pytest.mark.parametrize("cpu", ["sse2", "avx2", "avx512"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_partial_and_strided_stores_leave_their_neighbours_alone(cpu, dtype):
    cases = [(1, 1), (1, 7), (1, 13), (1, 31), (2, 17), (3, 33), (4, 21)]

    def function(x, y, rows):
        columns = [mnp.zeros((n, step), dtype).at[:, step // 2].set(x[:n].astype(dtype)) for step, n in cases]
        return columns, [y[:, :n].at[rows].add(y[rows, 1 : n + 1]) for _, n in cases]

    arguments = 9 * normal(40, dtype=np.float64), (9 * normal(6, 34)).astype(dtype), array(np.int32([4, 0, 4, 5, 1]))
    assert_close(run_for(runnable(cpu), function, *arguments), eagerly(function, *arguments))


def test_imported_arrays_start_on_a_cache_line_and_can_be_donated():
    x = mnp.asarray(np.ones((100, 33)))
    address = x.buffer.ctypes.data
    assert address % 64 == 0
    assert murni.jit(lambda x: x + 1, donate_argnums=0)(x).buffer.ctypes.data == address


ROWS = {
    "roll": lambda x: mnp.roll(x, (3, -1, 2), (0, 1, 2)),
    "edges": lambda x: mnp.concatenate([x[:1], x, x[-1:]]),
    "blocks": lambda x: mnp.concatenate([x[1:, 4:, 2:], x[1:, 1:3, 2:], x[1:, 2:5, 2:]], 1),
    "offset blocks": lambda x: mnp.concatenate([x[2:, 1:], x[:2, :-1]]),
    "padded roll": lambda x: mnp.pad(mnp.roll(x, 2, 0), 3),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_that_are_rearranged_equal_eager(name):
    def function(x):
        return ROWS[name](x) + ROWS[name](x * x)[::-1]

    assert_close(murni.jit(function)(normal(5, 7, 19)), eagerly(function, normal(5, 7, 19)))


def test_a_roll_of_rows_reads_once():
    (kernel,) = translated(lambda x: mnp.roll(x, 1, 0) * 2, normal(50, 70)).steps(Kernel)
    assert len(kernel.nests[0].loads) == 1


def innermost_extents(function, *arguments):
    """For each nest in a loop, how long the axis is along which it writes contiguously."""
    translation = translated(function, *arguments)
    blocks = [kernel.body for kernel in translation.steps(Kernel)]
    loops = [loop for block in [translation.program.steps, *blocks] for loop in translation.steps(Loop, block)]
    nests = translation.steps(Nest, loops) + [n for kernel in translation.steps(Kernel, loops) for n in kernel.nests]
    return [a.extent for nest in nests for a in nest.axes if ex.stride(nest.outputs[0].offset, a) == 1]


@pytest.mark.parametrize("components", [5, 8, 16, 19])
def test_any_number_of_components_is_stored_apart(components):
    assert min(innermost_extents(PROGRAMS["stream"], normal(30, 200, components))) >= 200


def spin(x, matrix):
    def turn(_, x):
        x = matrix @ x + mnp.roll(x, 1)
        return x / mnp.abs(x).sum()

    return lax.fori_loop(0, 20, turn, x)


@pytest.mark.parametrize("size", [3, 6])
def test_a_batch_of_small_things_goes_innermost(size):
    arguments = normal(1024, size), mnp.abs(normal(1024, size, size))
    assert min(innermost_extents(murni.vmap(spin), *arguments)) >= 16
    assert_close(murni.jit(murni.vmap(spin))(*arguments), eagerly(murni.vmap(spin), *arguments), 1e-3)


def test_a_layout_that_gains_nothing_costs_no_conversion():
    def function(x):
        return lax.fori_loop(0, 3, lambda _, x: mnp.tanh(x) * 2, x)

    assert not murni.explain(murni.jit(function, donate_argnums=0), normal(500, 3)).copies
