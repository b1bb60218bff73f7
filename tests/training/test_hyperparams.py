"""Cyclic schedules, plateaus and injected hyperparameters, against PyTorch and optax."""

import copy

import jax
import numpy as np
import optax
import pytest
import torch
from numpy.testing import assert_allclose
from table import floats
from torch.optim import lr_scheduler

import murni
import murni.numpy as jnp
from murni import nn, optim, random, store, tree

PARAMS = {"weight": floats(4, 6), "bias": floats(6)}


def rates_by_pytorch(scheduler, arguments, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, rates = scheduler(optimizer, **options), [optimizer.param_groups[0]["lr"]]
    for given in arguments:
        optimizer.step()
        scheduler.step(*given)
        rates.append(optimizer.param_groups[0]["lr"])
    return rates


# PyTorch counts from 0 to total_steps - 1, so each of its phases ends a step earlier.
ONE_CYCLE = {"max_lr": 2.0, "total_steps": 40, "pct_start": 0.25, "cycle_momentum": False}
THREE_LINES = ONE_CYCLE | {"anneal_strategy": "linear", "three_phase": True}


@pytest.mark.parametrize(
    ("schedule", "scheduler", "options"),
    [
        (optim.cosine_onecycle_schedule(39, 2.0, 0.25), "OneCycleLR", ONE_CYCLE),
        (optim.linear_onecycle_schedule(39, 2.0, 0.25, 0.475), "OneCycleLR", THREE_LINES),
        (optim.cosine_restarts_schedule(1.0, 7), "CosineAnnealingWarmRestarts", {"T_0": 7}),
        (
            optim.cosine_restarts_schedule(1.0, 2, 3, 0.1),
            "CosineAnnealingWarmRestarts",
            {"T_0": 2, "T_mult": 3, "eta_min": 0.1},
        ),
    ],
)
def test_schedules_match_pytorch(schedule, scheduler, options):
    expected = rates_by_pytorch(getattr(lr_scheduler, scheduler), [()] * 39, **options)
    assert_allclose(murni.jit(murni.vmap(schedule))(np.arange(40)), expected, 1e-5)
    assert_allclose([schedule(step) for step in range(40)], expected, 1e-5)


def test_phases_without_steps_and_late_restarts():
    assert_allclose([optim.cosine_onecycle_schedule(2, 1.0)(step) for step in range(4)], [1, 0.5, 4e-6, 4e-6], 1e-5)
    doubling = optim.cosine_restarts_schedule(1.0, 1, 2)
    assert doubling(jnp.int32(2**30 - 1)) == 1 and doubling(jnp.int32(2**30 - 2)) < 1e-6
    with pytest.raises(ValueError, match="pct_start <= pct_final"):
        optim.linear_onecycle_schedule(10, 1.0, 0.9)


LOSSES = np.float32(np.random.default_rng(0).uniform(1, 1.3, 40).round(1) - np.arange(40) // 13 / 4)


def scales(plateau, losses):
    state, found = plateau.init(np.float32(1)), []
    for loss in losses:
        update, state = plateau.update(np.float32(1), state, value=loss)
        found.append(update)
    return found, state


@pytest.mark.parametrize("options", [{"patience": 2}, {"patience": 1, "cooldown": 2, "min_scale": 0.01, "rtol": 0.2}])
def test_a_plateau_as_in_pytorch_and_optax(options):
    theirs = {"patience": options["patience"] - 1, "cooldown": options.get("cooldown", 0), "factor": 0.5, "eps": 0}
    theirs |= {"min_lr": options.get("min_scale", 0), "threshold": options.get("rtol", 1e-4)}
    for sign, mode in ((1, "min"), (-1, "max")):
        expected = rates_by_pytorch(lr_scheduler.ReduceLROnPlateau, LOSSES[:, None], mode=mode, **theirs)[1:]
        assert_allclose(scales(optim.reduce_on_plateau(0.5, **options), sign * LOSSES)[0], expected, 1e-6)
        assert expected[-1] < 0.2
    ours, theirs = (o.reduce_on_plateau(0.5, accumulation_size=3, **options) for o in (optim, optax.contrib))
    found, expected = scales(ours, LOSSES), scales(theirs._replace(update=jax.jit(theirs.update)), LOSSES)
    assert_allclose(tree.leaves(found), jax.tree.leaves(expected), 1e-6)
    assert found[1]._fields == expected[1]._fields


def trained(o, optimizer, params=PARAMS):
    state = optimizer.init(params)
    for _ in range(3):
        updates, state = optimizer.update(jax.tree.map(lambda p: p * p - 0.3, params), state, params)
        params = o.apply_updates(params, updates)
    return params, state


def test_scheduled_and_changed_hyperparameters_as_in_optax():
    def run(o, jit):
        optimizer = o.inject_hyperparams(o.adamw)(0.1, b1=o.linear_schedule(0.9, 0.5, 4), weight_decay=0.2)
        update, state, results = jit(optimizer.update), optimizer.init(PARAMS), []
        for step in range(5):
            state.hyperparams["learning_rate"] = 0.1 / (1 + step)
            updates, state = update({name: np.sin(step + x) for name, x in PARAMS.items()}, state, PARAMS)
            results += [updates["weight"], updates["bias"], state.count, *state.hyperparams.values()]
        return results, list(state.hyperparams)

    (found, names), (expected, their_names) = run(optim, murni.jit), run(optax, jax.jit)
    assert names == their_names
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("sgd", "adam", "adagrad", "lamb", "lion", "muon")),
        ("adamw", {"mask": lambda params: tree.map(lambda p: p.ndim > 1, params), "mu_dtype": jnp.bfloat16}),
        ("adafactor", {"min_dim_size_to_factor": 4, "momentum": 0.5, "weight_decay_rate": 0}),
        ("rmsprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_every_optimiser_can_be_injected(name, options):
    plain, injected = (
        make(0.1, **options) for make in (getattr(optim, name), optim.inject_hyperparams(getattr(optim, name)))
    )
    found, expected = trained(optim, injected), trained(optim, plain)
    for ours, theirs in zip(tree.leaves(found[0]), tree.leaves(expected[0])):
        assert_allclose(ours, theirs, 1e-4, 1e-5)
    after = murni.eval_shape(injected.update, PARAMS, found[1], PARAMS)[1]
    assert [x.dtype for x in tree.leaves(after.inner_state)] == [x.dtype for x in tree.leaves(expected[1])]


def test_states_change_and_resume_without_another_trace(tmp_path):
    def factory(learning_rate, **options):
        return optim.chain(optim.adam(learning_rate, **options), optim.reduce_on_plateau(0.5, 1))

    model = nn.freeze(nn.Linear(2, 2, key=random.key(0)), "bias"), jnp.ones(2, "float64")
    optimizer, traces = optim.inject_hyperparams(factory)(1, b1=optim.constant_schedule(0.5), eps=0.0), []

    @murni.jit
    def step(state):
        traces.append(state)
        updates, state = optimizer.update(tree.map(jnp.ones_like, model), state, model, value=1.0)
        return updates[1][0], state

    state = optimizer.init(model)
    for count, rate in enumerate([0.1, 2, np.float32(4), jnp.asarray(8.0)]):
        state.hyperparams["learning_rate"] = rate
        state = state._replace(hyperparams=state.hyperparams | {"eps": count})
        store.save(tmp_path / "state", copy.deepcopy(step(state)[1]))
        update, state = step(state)[0], store.load(tmp_path / "state", optimizer.init(model))
        assert_allclose(update, -float(rate) / (1 + count) / 2**count, 1e-6)  # Each loss that is no better halves it.
    assert len(traces) == 1 and state.hyperparams["b1"] == 0.5


def test_mistakes():
    adam = optim.inject_hyperparams(optim.adam)
    hyperparams = adam(optim.constant_schedule(0.1)).init(PARAMS).hyperparams
    for error, message, mistake in [
        (KeyError, "no hyperparameter 'lr'", lambda: hyperparams.update(lr=1)),
        (ValueError, "follows a schedule", lambda: hyperparams.update(learning_rate=1)),
        (ValueError, "cannot become", lambda: hyperparams.update(b1=np.ones(2))),
        (ValueError, "b2 must", lambda: adam(0.1, b2=1.0)),
        (ValueError, "static_args names", lambda: optim.inject_hyperparams(optim.adam, "mask")),
        (TypeError, "function that makes", lambda: optim.inject_hyperparams(optim.adam(0.1))),
        (TypeError, "needs the loss", lambda: scales(optim.reduce_on_plateau(), [None])),
        (ValueError, "factor must", lambda: optim.reduce_on_plateau(2.0)),
    ]:
        with pytest.raises(error, match=message):
            mistake()
