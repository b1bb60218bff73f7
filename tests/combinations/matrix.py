"""Every feature with every other: the choices, what one combination of them computes, and what it must give."""

import functools
import itertools
import pickle
import random
from typing import NamedTuple

import numpy as np
from combinations.models import MODELS, cast, problem

import murni
import murni.numpy as jnp
from murni import P, lax, optim, sharding, store

GROUPS = 3  # Of the batch, each with its own gradient under vmap.
LAYERS = ("vmap", "checkpoint", "scan", "custom_vjp", "second_order")
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 3e-2}


class Case(NamedTuple):
    model: str
    stack: str  # `grad` alone, with one of LAYERS, or with all of them.
    precision: str
    layout: str
    runtime: str
    storage: str

    def __str__(self):
        return "/".join(self)

    def pairs(self):
        return set(itertools.combinations(self, 2))


CHOICES = Case(
    model=tuple(MODELS),
    stack=("grad", *LAYERS, "all"),
    precision=tuple(TOLERANCE),
    layout=("one_device", "data", "fully_sharded", "tensor"),
    runtime=("eager", "native", "mpi", "xla-cpu"),
    storage=("in_memory", "round_trip"),
)


def product():
    return [*itertools.starmap(Case, itertools.product(*CHOICES))]


def pairwise():
    """Few cases that have every pair of choices between them: each is the one that adds most."""
    cases, seen, chosen = product(), set(), []
    random.Random(0).shuffle(cases)
    pairs = {case: case.pairs() for case in cases}

    def take(candidates):
        # Eager operations that communicate compile one by one, so those cases are the dearest.
        best = max(candidates, key=lambda c: (len(pairs[c] - seen), c.runtime != "eager" or c.layout == "one_device"))
        seen.update(pairs[best])
        chosen.append(best)

    for longest in itertools.product(CHOICES.stack[::-1], CHOICES.model):
        take(case for case in cases if (case.stack, case.model) == longest)
    while useful := [case for case in cases if pairs[case] - seen]:
        take(useful)
    return chosen


def loss(model, x, labels):
    return optim.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()


def grouped(count, *batch):
    return [x.reshape(count, -1, *x.shape[1:]) for x in batch]


def in_two_steps(function):
    def total(model, *batch):
        def step(total, half):
            return total + function(model, *half) / 2, None

        start = jnp.zeros((), jnp.promote_types(murni.tree.leaves(model)[0].dtype, jnp.float32))
        return lax.scan(step, start, grouped(2, *batch))[0]

    return total


def with_doubled_gradient(function):
    """The factor shows that the rule was used."""

    def backward(arguments, cotangent):
        model, *batch = arguments
        return *murni.vjp(lambda model: function(model, *batch), model)[1](2 * cotangent), None, None

    custom = murni.custom_vjp(function)
    custom.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return custom


def inner(first, second):
    return sum((a * b).sum() for a, b in zip(murni.tree.leaves(first), murni.tree.leaves(second), strict=True))


def layers_of(stack):
    return LAYERS if stack == "all" else (stack,)


def transformed(stack):
    """A function that gives the loss and its gradient, or for second order its Hessian times a direction."""
    layers, objective = layers_of(stack), loss
    for name, wrap in (("checkpoint", murni.checkpoint), ("custom_vjp", with_doubled_gradient), ("scan", in_two_steps)):
        objective = wrap(objective) if name in layers else objective

    def derivative(model, direction, *batch):
        def slope(model):
            value, gradient = murni.value_and_grad(objective)(model, *batch)
            return inner(gradient, direction), value

        if "second_order" in layers:
            return murni.grad(slope, has_aux=True)(model)[::-1]
        return murni.value_and_grad(objective)(model, *batch)

    def mapped(model, direction, *batch):
        return murni.vmap(derivative, (None, None, 0, 0))(model, direction, *grouped(GROUPS, *batch))

    return mapped if "vmap" in layers else derivative


def prepare(folder, models):
    """Leave each model's problem and JAX's float64 answers in `folder`, so that no worker needs JAX or PyTorch."""
    from combinations import oracle

    for name in models:
        arguments = problem(name)
        model, direction, *batch = murni.tree.map(np.asarray, cast(arguments, jnp.float64))
        answers = oracle.answers(name, *map(murni.tree.leaves, (model, direction)), *grouped(GROUPS, *batch))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((arguments, answers)))


def laid_out(layout, model, direction, *batch):
    if layout == "one_device":
        return model, direction, *batch
    mesh = murni.make_mesh([-1], ["devices"], devices=murni.devices()[:4])

    def by_features(weights):
        """Output features and input features take turns, so that products leave sums and need gathers."""
        leaves, structure = murni.tree.flatten(weights)
        turns = itertools.cycle([P("devices"), P(None, "devices")])
        specs = [next(turns) if w.ndim > 1 else P("devices") for w in leaves]
        return structure.unflatten([murni.device_put(w, murni.NamedSharding(mesh, s)) for w, s in zip(leaves, specs)])

    if layout == "tensor":
        return by_features(model), by_features(direction), *sharding.replicated(batch, mesh)
    weights = (sharding.replicated if layout == "data" else sharding.fully_sharded)((model, direction), mesh)
    return *weights, *sharding.data_parallel(batch, mesh)


def round_trip(tree, path):
    store.save(path, tree)
    loaded = store.load(
        path, murni.tree.map(lambda x: murni.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)
    )
    for before, after in zip(murni.tree.leaves(tree), murni.tree.leaves(loaded), strict=True):
        assert after.sharding == before.sharding and np.asarray(after).tobytes() == np.asarray(before).tobytes()
    return loaded


@functools.lru_cache(maxsize=1)
def function_for(case):
    return transformed(case.stack) if case.runtime == "eager" else murni.jit(transformed(case.stack))


def check(case, folder):
    """Run `case` in this process, which must have been started for its runtime."""
    arguments, answers = pickle.loads((folder / f"{case.model}.pickle").read_bytes())
    arguments = laid_out(case.layout, *cast(arguments, case.precision))
    is_split = any(x.sharding.shard_shape(x.shape) != x.shape for x in murni.tree.leaves(arguments[0]))
    assert is_split == (case.layout in ("fully_sharded", "tensor"))
    stored = round_trip if case.storage == "round_trip" else lambda tree, _: tree
    function = function_for(case._replace(storage=None))
    name = " ".join(case)  # Processes with nothing sharded do not keep in step, so no path is used for two trees.
    found = function(*stored(arguments, folder / f"{name} arguments"))
    value, *found = map(np.asarray, murni.tree.leaves(stored(found, folder / f"{name} results")))
    assert {x.dtype.name for x in found} == {case.precision}

    layers = layers_of(case.stack)
    wanted_value, *wanted = [x if "vmap" in layers else x.mean(axis=0) for x in answers["second_order" in layers]]
    wanted = [x * (2 if "custom_vjp" in layers else 1) for x in wanted]
    np.testing.assert_allclose(value, wanted_value, rtol=TOLERANCE[case.precision], strict=False)
    floor = max(map(np.linalg.norm, wanted)) / 20  # For a gradient in which terms cancel.
    for number, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert ours.shape == theirs.shape
        error = np.linalg.norm(ours.astype(np.float64) - theirs) / max(np.linalg.norm(theirs), floor)
        assert error <= TOLERANCE[case.precision], f"the derivative for weight {number} is off by {error:.2g}"
