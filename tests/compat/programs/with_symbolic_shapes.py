"""Programs that compute with symbolic shapes. A size is recorded as its values, since its spelling may differ."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax
from jax.core import max_dim, min_dim
from jax.errors import InconclusiveDimensionOperation
from jax.extend import core

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def _values(*sizes):
    functions = {"floordiv": lambda x, y: x // y, "mod": lambda x, y: x % y}
    points = [{"a": a, "b": b, "c": a + b} for a, b in ((1, 1), (2, 7), (9, 4), (30, 16))]
    return [[eval(str(size).replace("^", "**"), functions | point) for size in sizes] for point in points]


def _outcome(question):
    try:
        return int(question())
    except InconclusiveDimensionOperation:
        return 2
    except ValueError:
        return 3


def _spec(text, dtype=np.float32, **options):
    return jax.ShapeDtypeStruct(export.symbolic_shape(text, **options), dtype)


def specs_are_read():
    texts = ["a", "(a, b,)", "", "2*a + 1, a^2 - b*a, floordiv(a, 2), mod(a, 3), max(a, b), min(a, 4)"]
    kept = [("a, _, ...", (None, 2, 3, 4)), (None, (2, 3)), ("a, 2, ...", (5, 2)), ("3, _", (3, 2))]
    shapes = [*map(export.symbolic_shape, texts), *(export.symbolic_shape(text, like=like) for text, like in kept)]
    return [(_values(*shape), [*map(export.is_symbolic_dim, shape)]) for shape in shapes]


def bad_specs_are_refused():
    calls = [
        *({"shape_spec": text} for text in ("a b", "a, _", "...", "a / 2", "2.5", 3)),
        *({"shape_spec": text, "like": (2, None)} for text in ("a, _", "3, a", "a, b, c")),
        *({"shape_spec": "a", "constraints": given} for given in ("a >= 2", ["a"], ["a > 2"], ["1 >= 2"], ["1 == 2"])),
        {"shape_spec": "a", "constraints": ["a >= 2"], "scope": export.SymbolicScope()},
    ]
    return [_outcome(lambda call=call: len(export.symbolic_shape(**call))) for call in calls]


def comparisons_are_decided_or_inconclusive():
    questions = """
        a >= 1; a >= 2; a > 0; a < 1; a == b; a != b; a == 1; a + a == 2*a; a >= b; a + 2*b >= 32; a >= 16; a <= 64;
        a*b >= 128; a // 4 >= 4; a % 3 < 3; a - b >= 0; a >= b + 9; c >= b; a > c; max_dim(a, b) >= b; b <= 64;
        max_dim(a, b) == a; min_dim(a, 16) == 16; a % 4 == 0; a*b == d; 2*a*b + 1 == 2*d + 1; a == 2*b; a // 2 == b
    """.split(";")  # noqa: SIM905
    answers = []
    for constraints in (
        [],
        ["a >= 16", "b >= 8"],
        ["a >= b", "b >= 16"],
        ["a <= 64", "a >= b + 8"],
        ["a >= c + 1", "c >= b"],
        ["mod(a, 4) == 0"],
        ["a*b == d"],
        ["a == 2*b"],
    ):
        names = dict(zip("abcd", export.symbolic_shape("a, b, c, d", constraints=constraints)))
        names |= {"max_dim": max_dim, "min_dim": min_dim}
        answers.append([_outcome(lambda text=text, names=names: eval(text.strip(), names)) for text in questions])
    return np.array(answers)


def sizes_combine_only_within_a_scope():
    (a,), (other,) = export.symbolic_shape("a", constraints=["a >= 8"]), export.symbolic_shape("a")
    same, b = export.symbolic_shape("a, b", scope=a.scope)
    questions = [lambda: a == same, lambda: a == other, lambda: a + other, lambda: a + b >= 9, lambda: {a: 5}[same]]
    return [*map(_outcome, questions), isinstance(a.scope, export.SymbolicScope)]


def arguments_get_specs():
    arguments = ({"x": X, "y": jax.ShapeDtypeStruct((None, 5), np.int32)}, X[0], 1.5, [X, X.T])
    specs = export.symbolic_args_specs(arguments, ["a, ...", None, None, ["b, _", "_, 2*b"]], constraints=["a >= b"])
    leaves = jax.tree.leaves(specs)
    return [(_values(*x.shape), np.zeros((), x.dtype)) for x in leaves], leaves[0].shape[0] >= leaves[4].shape[0]


def shapes_are_inferred():
    def function(x, w):
        a, b, _ = x.shape
        scanned = lax.scan(lambda h, row: (h + row,) * 2, x[0], x)
        moved = jnp.concatenate([x, x], 1), x.reshape(-1, 3), x[:, :2], x[::2], x[1:], jnp.pad(x, 1), x.T
        made = jnp.arange(a), jnp.ones((max_dim(a, b), 2 * b)), x / a, jnp.asarray(a * b), x.mean((0, 1))
        slid = [lax.conv(x.mT, jnp.ones((2, 3, 3)), (2,), padding) for padding in ("SAME", "VALID")]
        mapped = jax.vmap(jax.jit(jax.nn.softmax))(x @ w), jax.grad(lambda x: jnp.tanh(x).sum())(x)
        return scanned, moved, made, slid, mapped, jax.random.normal(jax.random.key(0), x.shape)

    results = jax.tree.leaves(jax.eval_shape(function, _spec("a, b, 3"), X.T))
    return [(_values(*x.shape), np.zeros((), x.dtype)) for x in results]


def constraints_shape_the_results():
    sliced = jax.eval_shape(lambda x: x[: x.shape[1], :16], _spec("a, b", constraints=["a >= b", "b >= 16"]))
    halved = jax.eval_shape(lambda x: x.reshape(2, -1), _spec("a", constraints=["a == 2*b"]))
    return _values(*sliced.shape, *halved.shape)


def tracing_teaches_nothing_about_a_size():
    x = _spec("a, 3")
    jax.eval_shape(lambda x: (x[5], jnp.sort(x, 0), x.sum(0), jnp.cumsum(x, 0)), x)
    return _outcome(lambda: x.shape[0] >= 2), _values(*jax.eval_shape(lambda x: x[:4], x).shape)


def a_jaxpr_has_symbolic_types_and_can_be_bound_again():
    def rebound(x):
        values = {closed.jaxpr.invars[0]: x}
        for eqn in closed.eqns:
            operands = [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in eqn.invars]
            result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
            values.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result]))
        return [values[atom] for atom in closed.jaxpr.outvars]

    def function(x):
        return (x @ x.T / x.shape[0]).reshape(-1), lax.iota(np.int32, x.shape[0]), lax.pad(x[1:], 0.0, [(1, 2, 0)] * 2)

    closed = jax.make_jaxpr(function)(x := _spec("a, 3"))
    traced = jax.jit(function).trace(x)
    described = [*closed.in_avals, *closed.out_avals, *jax.eval_shape(rebound, x), *traced.out_info]
    names = {eqn.primitive.name for eqn in closed.eqns}
    return [_values(*own.shape) for own in (*described, *jax.jit(function).eval_shape(x))], "dim_as_value" in names
