"""Optimisers, schedules and losses against optax, and what they do better."""

import functools
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from table import bools, floats, ints

import murni
import murni.numpy as jnp
from murni import nn, optim, random, tree

PARAMS = {"dense": {"weight": floats(4, 6), "bias": floats(6)}, "tall": floats(5, 3), "kernel": floats(2, 5, 4)}
MATRICES = {"dense": {"weight": True, "bias": False}, "tall": True, "kernel": False}
LABELS = {"dense": "a", "tall": "b", "kernel": "c"}


def muon(o):
    return o.muon if o is optim else o.contrib.muon


OPTIMIZERS = {
    "sgd": lambda o: o.sgd(0.1),
    "momentum": lambda o: o.sgd(o.linear_schedule(0.1, 0.01, 10), 0.9),
    "nesterov": lambda o: o.sgd(0.05, 0.8, nesterov=True),
    "adam": lambda o: o.adam(0.05),
    "nadam": lambda o: o.adam(0.05, 0.8, 0.9, 1e-3, 1e-3, nesterov=True),
    "adamw": lambda o: o.adamw(0.05, weight_decay=0.3, mask=MATRICES),
    "adamw, scheduled decay": lambda o: o.adamw(0.05, weight_decay=o.linear_schedule(0.5, 0.0, 10)),
    "adafactor": lambda o: o.adafactor(0.05, min_dim_size_to_factor=4),
    "adafactor, momentum": lambda o: o.adafactor(0.05, 2, 0.7, -2, False, 0.5, 0.9, weight_decay_rate=0.01),
    "adagrad": lambda o: o.adagrad(0.2),
    "rmsprop": lambda o: o.rmsprop(0.02, initial_scale=1.0),
    "rmsprop, centred": lambda o: o.rmsprop(0.02, eps=1e-2, centered=True, momentum=0.5, bias_correction=True),
    "rmsprop, as PyTorch": lambda o: o.rmsprop(0.02, 0.99, eps_in_sqrt=False, bias_correction=True),
    "lamb": lambda o: o.lamb(0.02, weight_decay=0.1),
    "lion": lambda o: o.lion(0.02, weight_decay=0.1),
    "muon": lambda o: muon(o)(0.05, weight_decay=0.1, adam_weight_decay=0.2),
    "muon, consistent": lambda o: muon(o)(0.05, nesterov=False, consistent_rms=0.2, adam_learning_rate=0.01),
    "lbfgs, fixed steps": lambda o: o.lbfgs(0.1, memory_size=3, linesearch=None),
    "clipping": lambda o: o.chain(o.clip_by_global_norm(5.0), o.clip(1.0), o.clip_by_block_rms(0.5), o.scale(-0.1)),
    "ema": lambda o: o.chain(o.ema(0.8), o.scale_by_schedule(lambda count: -0.2 / (1 + count))),
    "accumulation": lambda o: o.MultiSteps(o.adam(0.1), 3),
    "summed accumulation": lambda o: o.MultiSteps(o.sgd(0.02), lambda step: 1 + step, use_grad_mean=False),
    "finite": lambda o: o.apply_if_finite(o.adam(0.05), 3),
    "masked": lambda o: o.chain(o.masked(o.scale_by_adam(), MATRICES), o.scale(-0.05)),
    "partition": lambda o: o.partition({"a": o.adam(0.05), "b": o.sgd(0.1, 0.5), "c": o.set_to_zero()}, LABELS),
}


def stepper(library, o, optimizer):
    def step(params, state, noise):
        gradients = library.tree.map(lambda p, n: p + 0.3 * library.numpy.sin(2 * p) + n, params, noise)
        updates, state = optimizer.update(gradients, state, params)
        return o.apply_updates(params, updates), state

    return library.jit(step)


def assert_trees_close(found, expected, tolerance):
    for ours, theirs in zip(tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours, theirs, tolerance, tolerance)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_follows_optax_for_20_steps(name):
    ours, theirs = OPTIMIZERS[name](optim), OPTIMIZERS[name](optax)
    our_step, their_step = stepper(murni, optim, ours), stepper(jax, optax, theirs)
    found, expected = (PARAMS, ours.init(PARAMS)), (PARAMS, theirs.init(PARAMS))
    types = tree.map(lambda x: x.type, found[1])
    for step in range(20):
        noise = tree.map(lambda p: floats(*p.shape, seed=step) * ("lbfgs" not in name) / 4, PARAMS)  # noqa: B023
        found, expected = our_step(*found, noise), their_step(*expected, noise)
        assert_trees_close(found[0], expected[0], 1e-4)
    assert tree.map(lambda x: x.type, found[1]) == types  # Or every step would compile twice.
    if "muon" not in name:  # optax keeps Muon's coefficients in the state.
        assert_trees_close(found[1], expected[1], 1e-3)


class Mixed(nn.Module):
    trained: murni.Array
    half: murni.Array
    frozen: murni.Array
    indices: murni.Array
    table: murni.Array = nn.buffer()


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"adamw", "masked", "partition"}))
def test_keeps_no_state_for_what_is_not_trained_and_is_safe_in_half_precision(name):
    module = Mixed(floats(4, 6), np.zeros(3, np.float16), floats(7), ints(7), floats(7))
    params = tree.map(lambda x: x if callable(x) else jnp.asarray(x), [nn.freeze(module, "frozen"), jnp.tanh])
    gradients = murni.grad(lambda p: p[1](p[0].trained).sum() + p[0].frozen.sum() + p[0].table.sum())(params)
    optimizer = OPTIMIZERS[name](optim)
    updates, state = optimizer.update(gradients, optimizer.init(params), params)
    assert not any(7 in leaf.shape or leaf.dtype == np.float16 for leaf in tree.leaves(state))
    new, function = optim.apply_updates(params, updates)
    assert function is jnp.tanh and new.half.dtype == np.float16
    for field in ("half", "frozen", "indices", "table"):
        assert_array_equal(getattr(new, field), getattr(module, field))


def rosenbrock(p):
    x = p["x"]
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() + (p["y"] - 3) ** 4 / 50


@pytest.mark.parametrize("start", [[-1.2, 1.0], [3.0, -2.0, 0.5]])
def test_lbfgs_follows_optax_and_its_line_search(start):
    def path(library, o):
        optimizer, params = o.lbfgs(memory_size=4), {"x": np.array(start), "y": np.array(0.0)}

        @library.jit
        def step(params, state):
            value, grad = o.value_and_grad_from_state(rosenbrock)(params, state=state)
            updates, state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=rosenbrock)
            return o.apply_updates(params, updates), state

        state, points = optimizer.init(params), []
        for _ in range(20):
            params, state = step(params, state)
            points.append([*np.asarray(params["x"]), params["y"], state[2].info.num_linesearch_steps])
        return np.array(points)

    with jax.enable_x64(), murni.core.settings.using(x64=True):  # In float32, rounding soon parts the two paths.
        found, expected = path(murni, optim), path(jax, optax)
    assert expected[:, -1].max() > 1
    assert_allclose(found, expected, 1e-6, 1e-6)


def test_lbfgs_fits_a_module_and_backs_out_of_nan():
    model = nn.freeze(nn.replace(nn.Linear(2, "scalar", key=random.key(0)), "weight", jnp.full((1, 2), 0.3)), "bias")

    def loss(model, target):
        return (model(jnp.ones(2)) - model.bias[0] - target) ** 2 - 1e-3 * jnp.log(model.weight).sum()

    @murni.jit
    def step(model, state):
        value, grad = murni.value_and_grad(loss)(model, 0.0)
        updates, state = optimizer.update(grad, state, model, value=value, grad=grad, value_fn=loss, target=0.0)
        return optim.apply_updates(model, updates), state

    optimizer = optim.lbfgs()
    fitted, state = model, optimizer.init(model)
    for _ in range(25):
        fitted, state = step(fitted, state)
    assert_allclose(fitted.weight, np.full((1, 2), np.sqrt(1e-3 / 4)), 1e-3)
    assert_array_equal(fitted.bias, model.bias)


def test_steps_that_are_not_finite_are_skipped():
    optimizer = optim.apply_if_finite(optim.sgd(1.0, 0.5), max_consecutive_errors=2)
    state, found = optimizer.init(0.0), []
    for gradient in (1.0, np.nan, np.inf, 1.0, np.nan, np.nan, np.nan):
        update, state = optimizer.update(gradient, state)
        found.append(update)
    assert_array_equal(found, [-1, 0, 0, -1.5, 0, 0, np.nan])
    assert state.total_notfinite == 5


def test_masks_and_optimisers_by_path():
    model = nn.freeze(nn.MLP(2, 2, 2, 1, key=random.key(0)), "layers.0.bias")
    ones = tree.map(jnp.ones_like, model)

    def steps(optimizer):
        return [float(x.mean()) for x in tree.leaves(nn.parameters(optimizer.update(ones, optimizer.init(model))[0]))]

    for mask in ("**.weight", nn.select(model, "layers.*.weight"), lambda p: tree.map(lambda x: x.ndim > 1, p)):
        assert steps(optim.masked(optim.scale(2), mask)) == [2, 2, 1]
    by_path = {"layers.1.bias": optim.scale(2), "layers.1": optim.scale(3), "**": optim.set_to_zero()}
    assert steps(optim.partition(by_path)) == [0, 3, 2]
    with pytest.raises(ValueError, match=r"layers\.0\.weight matches no pattern"):
        steps(optim.partition({"layers.1": optim.scale(3)}))
    with pytest.raises(ValueError, match="Nothing in the tree"):
        steps(optim.masked(optim.scale(2), "**.kernel"))


def test_muon_treats_stacked_matrices_one_by_one():
    gradients = floats(2, 6, 3)
    stacked, single = optim.muon(0.1, mask=True, output_axis=-2), optim.muon(0.1)
    expected = [single.update(g.T, single.init(g.T), g.T)[0].T for g in gradients]
    assert_allclose(stacked.update(gradients, stacked.init(gradients), gradients)[0], expected, 1e-4, 1e-5)


def test_half_precision_neither_overflows_nor_underflows():
    big, tiny = jnp.full(4, 3e4, jnp.float16), jnp.full(4, 1e-6, jnp.float16)
    assert_allclose(optim.clip_by_global_norm(1.0).update(big, ())[0], np.full(4, 0.5), 1e-6)
    adam = optim.adam(0.25)
    for gradient in (big, tiny):
        assert_allclose(adam.update(gradient, adam.init(gradient))[0], np.full(4, -0.25), 2e-2)


@pytest.mark.parametrize(("dtype", "size"), [(jnp.bfloat16, 1.0), (jnp.float16, 1e-8), (jnp.float16, 1e3)])
def test_mixed_precision_keeps_small_and_large_gradients(dtype, size):
    model, x = nn.freeze(nn.MLP(3, 2, 8, 1, jnp.tanh, key=random.key(0)), "layers.0.bias"), floats(5, 3)

    def loss(model, x):
        y = murni.vmap(model)(x)
        return size * optim.l2_loss(y, jnp.ones_like(y)).mean(), y

    (value, y), gradients = murni.jit(optim.mixed_value_and_grad(loss, dtype, has_aux=True))(model, x)
    (expected, _), exact = murni.value_and_grad(loss, has_aux=True)(model, x)
    assert (y.dtype, value.dtype) == (dtype, np.float32)
    assert_allclose(value, expected, 2e-2)
    assert_trees_close(
        *(tree.leaves(tree.map(lambda g: np.asarray(g) / size, nn.parameters(t))) for t in (gradients, exact)), 1e-2
    )
    adam = optim.adam(0.1)
    assert optim.apply_updates(model, adam.update(gradients, adam.init(model))[0]).layers[0].weight.dtype == np.float32


def test_a_running_average_of_a_model():
    average = optim.incremental_update({"w": 1.0, "n": jnp.array(5)}, {"w": 0.0, "n": jnp.array(1)}, 0.25)
    assert (average["w"], average["n"]) == (0.25, 1)


def test_mistakes():
    with pytest.raises(ValueError, match="needs the parameters"):
        optim.adamw(0.1).update(PARAMS, optim.adamw(0.1).init(PARAMS))
    with pytest.raises(ValueError, match=r"update of w is float32\[3,1\]"):
        optim.apply_updates({"w": floats(3)}, {"w": floats(3, 1)})
    with pytest.raises(TypeError, match="gradient transformation"):
        optim.chain(optim.adam)
    with pytest.raises(TypeError, match="needs the loss"):
        optim.lbfgs().update(PARAMS, optim.lbfgs().init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="b2 must"):
        optim.adam(0.1, b2=1.0)


SCHEDULES = [
    ("constant_schedule", 0.3),
    ("linear_schedule", 1.0, 0.1, 10, 3),
    ("linear_schedule", 1.0, 0.1, 0),
    ("polynomial_schedule", 1.0, 0.1, 0.5, 10),
    ("cosine_decay_schedule", 1.0, 12, 0.1, 2.0),
    ("exponential_decay", 1.0, 4, 0.5, 3, True, 0.1),
    ("exponential_decay", 1.0, 4, 2.0, 0, False, 9.0),
    ("piecewise_constant_schedule", 1.0, {10: 0.5, 4: 0.1}),
    ("join_schedules", [lambda n: n * 1.0, lambda n: 5.0 - n], [6]),
    ("warmup_constant_schedule", 0.0, 1.0, 5),
    ("warmup_cosine_decay_schedule", 0.0, 1.0, 5, 15, 0.1),
    ("warmup_cosine_decay_schedule", 0.0, 1.0, 0, 15),
    ("warmup_exponential_decay_schedule", 0.0, 1.0, 5, 3, 0.5),
    ("piecewise_interpolate_schedule", "linear", 1.0, {10: 0.5, 4: 3.0}),
    ("cosine_onecycle_schedule", 17, 2.0),
    ("linear_onecycle_schedule", 17, 2.0, 0.2, 0.7, 10, 100),
    (
        "sgdr_schedule",
        [{"init_value": 0.1, "peak_value": 1 / n, "warmup_steps": n, "decay_steps": 3 * n} for n in (1, 2, 3)],
    ),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule[0])
def test_schedules_match_optax(schedule):
    ours, theirs = (getattr(o, schedule[0])(*schedule[1:]) for o in (optim, optax))
    expected = jax.jit(jax.vmap(theirs))(np.arange(20))
    assert_allclose([ours(step) for step in range(20)], expected, 1e-5, 1e-7)
    assert_allclose(murni.vmap(ours)(np.arange(20)), expected, 1e-5, 1e-7)


LOGITS, SHARES = floats(3, 4) * 3, floats(3, 4, low=0.1, high=0.9)
LOSSES = [
    ("softmax_cross_entropy", SHARES, {}),
    ("softmax_cross_entropy", SHARES, {"axis": 0, "where": bools(3, 4) | np.eye(3, 4, dtype=bool)}),
    ("softmax_cross_entropy_with_integer_labels", ints(3, high=4), {}),
    ("softmax_cross_entropy_with_integer_labels", ints(4, high=3), {"axis": 0}),
    ("sigmoid_binary_cross_entropy", SHARES, {}),
    ("sigmoid_focal_loss", bools(3, 4), {"alpha": 0.25}),
    *((name, SHARES, {}) for name in ("squared_error", "l2_loss", "log_cosh", "kl_divergence", "cosine_similarity")),
    ("huber_loss", SHARES, {"delta": 2.0}),
    ("hinge_loss", np.sign(floats(3, 4, seed=1)), {}),
    ("smooth_labels", 0.1, {}),
]


@pytest.mark.parametrize(("name", "second", "options"), LOSSES, ids=[loss[0] for loss in LOSSES])
def test_losses_match_optax(name, second, options):
    def both(library, o, x):
        value, pull = library.vjp(lambda x: getattr(o, name)(x, second, **options), x)
        return value, pull(floats(*value.shape))

    assert_trees_close(both(murni, optim, LOGITS), jax.jit(functools.partial(both, jax, optax))(LOGITS), 2e-5)


@pytest.mark.parametrize("jit", [lambda function: function, murni.jit])
def test_an_impossible_class_costs_nothing(jit):
    logits = jnp.array([0, 0, -jnp.inf])
    for loss, labels in (
        (optim.softmax_cross_entropy, [1, 0, 0]),
        (optim.softmax_cross_entropy_with_integer_labels, 0),
    ):
        value, gradient = jit(murni.value_and_grad(loss))(logits, np.array(labels))
        assert_allclose(value, 0.693147, 1e-6)
        assert_allclose(gradient, [-0.5, 0.5, 0], 1e-6)


def test_losses_at_the_extremes():
    certain = jnp.array([jnp.inf, -jnp.inf, 200])
    for loss in (optim.sigmoid_binary_cross_entropy, functools.partial(optim.sigmoid_focal_loss, gamma=0.5)):
        value, gradient = murni.value_and_grad(lambda x: loss(x, jnp.array([1, 0, 1])).sum())(certain)  # noqa: B023
        assert_array_equal([value, *gradient], np.zeros(4))
    assert optim.kl_divergence(jnp.array([0, -jnp.inf]), jnp.array([1.0, 0])) == 0
    assert_allclose(optim.log_cosh(jnp.array([1e-4, -500])), [5e-9, 500 - np.log(2)], 1e-5)
    for label in (-100, 4):
        with pytest.raises(IndexError, match=f"label {label} is not one of 4"):
            murni.jit(optim.softmax_cross_entropy_with_integer_labels)(LOGITS, np.array([0, label, 1]))
    with pytest.raises(ValueError, match="one shape"):
        optim.l2_loss(floats(3, 1), floats(3))
    with pytest.raises(ValueError, match="integer_labels"):
        optim.softmax_cross_entropy(floats(4, 4), ints(4))


MIXING = """
import murni.compat
murni.compat.install()
import numpy as np, optax
import murni
from murni import nn, optim, random, tree

model = nn.freeze(nn.MLP(3, 2, 4, 1, key=random.key(0)), "layers.0")

def train(optimizer):
    @murni.jit
    def step(model, state):
        gradients = murni.grad(lambda model: (model(np.ones(3, np.float32)) ** 2).sum())(model)
        updates, state = optimizer.update(gradients, state, model)
        return optim.apply_updates(model, updates), state

    trained, state = model, optimizer.init(model)
    for _ in range(3):
        trained, state = step(trained, state)
    return np.concatenate([np.ravel(x) for x in tree.leaves(trained)]), state

def pieces(a, b):
    return a.clip_by_global_norm(0.1), b.scale_by_adam(), b.add_decayed_weights(0.1), a.scale(-0.1)

expected, ours = train(optim.chain(*pieces(optim, optim)))
found, state = train(optim.chain(*pieces(optim, optax)))
np.testing.assert_allclose(found, expected, 1e-4, 1e-6)
assert len(tree.leaves(state)) == len(tree.leaves(ours)) == 5
found, state = train(optax.chain(*pieces(optax, optim)))
np.testing.assert_allclose(found, expected, 1e-4, 1e-6)
assert optax.tree.get(state, "count") == 3
found, _ = train(optax.chain(optim.MultiSteps(optim.chain(*pieces(optim, optax)), 1).gradient_transformation()))
np.testing.assert_allclose(found, expected, 1e-4, 1e-6)
"""


def test_pieces_mix_with_those_of_optax():
    result = subprocess.run([sys.executable, "-c", MIXING], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
