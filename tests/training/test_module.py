"""What a Module promises as a dataclass and as a pytree, and how it is edited."""

import collections
import copy
import dataclasses
import functools
import pickle
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import murni
import murni.numpy as jnp
from murni import lax, nn, optim, random, tree

KEY = random.key(0)
X = np.array([1.0, -2.0, 0.5], np.float32)


class Everything(nn.Module):
    layers: list
    extras: dict
    order: murni.Array
    table: murni.Array = nn.buffer()
    name: str = "net"
    repeats: int = 2
    double: bool = True

    def __init__(self, key=KEY, **settings):
        self.layers = [nn.Linear(3, 3, key=key), nn.relu, nn.Dropout(0.0), (nn.Linear(3, 3, key=key), 2)]
        self.extras = {"gain": jnp.ones(3), "kind": "plain"}
        self.order, self.table = jnp.array([2, 0, 1]), jnp.full(3, 0.5)
        for name, value in settings.items():
            setattr(self, name, value)

    def __call__(self, x):
        last, count = self.layers[-1]
        for layer in [*self.layers[:-1] * self.repeats, *[last] * count]:
            x = layer(x)
        return (x * self.extras["gain"] + self.table)[self.order] * (2 if self.double else 1)


class Language(nn.Module, ties={"head.weight": "embedding.weight"}):
    embedding: nn.Embedding
    head: nn.Linear

    def __call__(self, token):
        return self.head(jnp.tanh(self.embedding(token)))


def language():
    return Language(nn.Embedding(5, 3, key=KEY), nn.Linear(3, 5, key=KEY))


def loss(model, x=X):
    return jnp.sum(model(x) ** 2)


def trained(model, x=X):
    optimizer = optim.adamw(0.1, weight_decay=0.5)
    state = optimizer.init(model)

    @murni.jit
    def step(model, state):
        updates, state = optimizer.update(murni.grad(loss)(model, x), state, model)
        return optim.apply_updates(model, updates), state

    for _ in range(4):  # From the third call on, jit takes its generated path.
        model, state = step(model, state)
    return model, state


def test_leaves_are_the_arrays_alone():
    assert tree.leaves(nn.Dropout()) == []
    assert [murni.tree_util.keystr(path) for path, _ in tree.leaves_with_path(Everything())] == [
        *(".layers[0].weight", ".layers[0].bias", ".layers[3][0].weight", ".layers[3][0].bias"),
        *(".extras['gain']", ".order", ".table"),
    ]


THROUGH = {
    "jit": lambda m: murni.jit(lambda m: m)(m),
    "checkpoint": lambda m: murni.checkpoint(lambda m: m)(m),
    "vmap": lambda m: murni.vmap(lambda m, _: m, (None, 0), None)(m, jnp.ones(2)),
    "jvp": lambda m: murni.jvp(lambda m: m, (m,), (m,))[0],
    "scan": lambda m: lax.scan(lambda m, _: (m, None), m, length=2)[0],
    "while": lambda m: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1]), (0, m))[1],
    "cond": lambda m: lax.cond(jnp.array(True), lambda: m, lambda: Everything(random.key(1))),
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("through", THROUGH)
def test_passes_through(through):
    model = Everything()
    result = THROUGH[through](model)
    assert tree.structure(result) == tree.structure(model)
    assert (result.name, result.repeats, result.layers[1], result.extras["kind"]) == ("net", 2, nn.relu, "plain")
    assert_array_equal(result(X), model(X))


def test_stand_ins_for_arrays_keep_the_structure():
    model = Everything()
    for stand_in in (0, True, 1.5, "label", murni.ShapeDtypeStruct((), jnp.float32)):
        mapped = tree.map(lambda _: stand_in, model)  # noqa: B023
        assert tree.structure(mapped) == tree.structure(nn.replace(mapped, "layers.0.bias", stand_in))
        assert tree.structure(mapped) == tree.structure(model) == tree.structure(murni.grad(loss)(model))
    assert tree.structure(murni.eval_shape(Everything, KEY)) == tree.structure(model)


def test_a_module_of_axes_maps_one_field():
    layer = nn.Linear(3, 2, key=KEY)
    axes = nn.replace(tree.map(lambda _: None, layer), "bias", 0)
    found = murni.vmap(lambda layer: layer(X), (axes,))(nn.replace(layer, "bias", jnp.eye(2)))
    assert_allclose(found, np.asarray(layer.weight) @ X + np.eye(2), 1e-6)


def test_an_ensemble_is_a_vmap_of_the_constructor():
    keys = random.split(KEY, 2)
    found = murni.vmap(lambda model: model(X))(murni.vmap(Everything)(keys))
    assert_allclose(found, [Everything(key)(X) for key in keys], 1e-5)


def test_static_values_compare_by_type_and_value():
    traces = []
    show = murni.jit(lambda model: traces.append(repr(model.name)))
    for name in (0, 0, 0, 0.0, False, 0.0, [0], [0], [False], 0):
        show(Everything(name=name))
    assert traces == ["0", "0.0", "False", "[0]", "[False]"]


def test_functions_that_one_line_makes_are_equal_unless_they_can_differ():
    def structure(slope):
        functions = [lambda x, slope=slope: x * slope, functools.partial(nn.leaky_relu, negative_slope=slope)]
        return tree.structure([nn.Sequential([nn.Identity(), *functions]), *map(nn.Lambda, functions)])

    def closure(slope):
        return tree.structure(nn.Lambda(lambda x: x * slope))

    assert structure(0.1) == structure(0.1) != structure(0.2)
    assert closure(0.1) != closure(0.2)


def test_a_jitted_call_notices_edits():
    call, model = murni.jit(lambda model: (model, model(X))), Everything()
    for _ in range(3):
        model, before = call(model)
    assert_allclose(call(nn.replace(model, "double", False))[1], before / 2)
    with pytest.raises(dataclasses.FrozenInstanceError, match=r"nn\.replace"):
        model.double = False
    with pytest.raises(AttributeError):
        model.doubel = False


def test_generated_init_and_inheritance():
    class Scale(nn.Module):
        factor: murni.Array
        tags: list = dataclasses.field(default_factory=list)
        power: int = 1

    class Shifted(Scale):
        shift: float = 0.0

        def __post_init__(self):
            self.shift = float(self.shift)

    class Loud(nn.Linear):
        def __call__(self, x):
            return 10 * super().__call__(x)

    model = dataclasses.replace(Shifted(jnp.ones(2), shift=1), power=3)
    assert (model.tags, model.power, repr(model.shift), Scale.power, len(tree.leaves(model))) == ([], 3, "1.0", 1, 1)
    assert_array_equal(Loud(3, 2, key=KEY)(X), 10 * nn.Linear(3, 2, key=KEY)(X))


def test_mistakes_in_init():
    class Forgetful(nn.Module):
        size: int

        def __init__(self):
            pass

    class Hasty(nn.Module):
        def __init__(self):
            tree.leaves(self)

    with pytest.raises(TypeError, match="until its __init__ has ended"):
        Hasty()
    with pytest.raises(TypeError, match="did not set the field size"):
        Forgetful()
    with pytest.raises(AttributeError, match="`colour: its type`"):
        Everything(colour="red")


def test_a_layer_cannot_hide_in_a_static_value():
    layer = nn.Linear(3, 3, key=KEY)
    layers = {"all": [layer]}
    for hidden in (
        *(layer.__call__, functools.partial(layer, key=None), [layer, layer.__call__], types.SimpleNamespace(a=layer)),
        *(lambda x: layer(x), lambda x, layer=layer: layer(x), lambda x: layers["all"][0](x)),
        *(murni.vmap(layer), murni.checkpoint(layer), murni.jit(murni.vmap(layer))),
    ):
        with pytest.raises(TypeError, match="no gradient would reach"):
            Everything(name=hidden)
        with pytest.raises(TypeError, match="no gradient would reach"):
            nn.replace(Everything(), "layers.0", hidden)
    apply = murni.jit(lambda layer, x: layer(x))
    assert_array_equal([apply(layer, X) for _ in range(3)][-1], Everything(name=apply).name(layer, X))


def test_an_ordered_dict_keeps_its_order_and_its_static_values():
    model = Everything(extras=collections.OrderedDict(rate=0.5, gain=jnp.ones(3), act=nn.relu))
    result = pickle.loads(pickle.dumps(trained(model)[0]))
    assert list(result.extras) == ["rate", "gain", "act"] and repr(result.extras["rate"]) == "0.5"
    assert nn.parameter_count(result) == 27 and not np.array_equal(result.extras["gain"], np.ones(3))


def test_tensors_from_pytorch_are_weights():
    model = Everything(extras={"gain": torch.ones(3)})
    assert type(model.extras["gain"]) is type(jnp.ones(3)) and nn.parameter_count(model) == 27
    assert optim.apply_updates([torch.ones(2)], [jnp.ones(2)])[0].tolist() == [2, 2]
    differentiated = optim.mixed_value_and_grad(lambda w, x: ((w * x).sum(), x), has_aux=True)
    assert differentiated(jnp.ones(2), torch.ones(2))[0][1].dtype == jnp.bfloat16


def test_prints_as_a_tree():
    assert repr(nn.freeze(language(), "head")) == (
        "Language(  # 15 parameters, 5 not trained\n"
        "  embedding=Embedding(weight=float32[5,3])  # 15 parameters\n"
        "  head=Linear(weight=<tied to embedding.weight>, bias=float32[5] (frozen), in_features=3, out_features=5)"
        "  # 0 parameters, 5 not trained\n)"
    )
    text = repr(Everything())
    assert "\n    relu\n" in text and "table=float32[3] (buffer)" in text and "27 parameters, 6 not trained" in text


def test_edits_by_path():
    model = Everything()
    edited = nn.modify(model, "**.bias", jnp.zeros_like)
    assert not edited.layers[0].bias.any() and not edited.layers[3][0].bias.any() and model.layers[0].bias.all()
    assert nn.replace(model, "layers[1]", jnp.tanh).layers[1] is jnp.tanh
    assert len(tree.leaves(nn.replace(model, "layers.1", nn.LayerNorm(3)))) == len(tree.leaves(model)) + 2
    assert len(tree.leaves(nn.replace(nn.Linear(3, 3, False, key=KEY), "bias", jnp.ones(3)))) == 2
    assert nn.replace({"a": (1, {"b": 2})}, "a.1.b", 3) == {"a": (1, {"b": 3})}
    for edit in (lambda path: nn.replace(model, path, 0), lambda path: nn.freeze(model, path)):
        with pytest.raises(ValueError, match=r"closest are 'layers\.0\.weight'"):
            edit("layers.0.wieght")


def test_frozen_arrays_buffers_and_integers_are_not_trained():
    model = nn.freeze(Everything(), "layers.0", "extras.gain")
    gradients, whole = murni.grad(loss)(model), murni.grad(loss)(Everything())
    assert not any(g.any() for g in (gradients.layers[0].weight, gradients.extras["gain"], gradients.table))
    assert whole.layers[0].weight.any()
    assert_array_equal(gradients.layers[3][0].weight, whole.layers[3][0].weight)

    result, state = trained(model)
    changed = [not np.array_equal(a, b) for a, b in zip(tree.leaves(result), tree.leaves(model))]
    assert changed == [False, False, True, True, False, False, False]
    assert sum(leaf.size for leaf in tree.leaves(state)) == 1 + 2 * nn.parameter_count(model) == 25
    assert tree.structure(nn.unfreeze(model)) == tree.structure(Everything())
    assert nn.parameter_count(pickle.loads(pickle.dumps(model))) == 12


def test_a_new_head_on_a_frozen_model_is_trained():
    model = nn.replace(nn.freeze(nn.MLP(3, 2, 4, 1, key=KEY)), "layers.1", nn.Linear(4, 1, key=KEY))
    assert nn.parameter_count(model) == 5
    with pytest.raises(TypeError, match="inside a Module"):
        nn.freeze({"w": jnp.ones(2)})


def test_a_tied_weight_stays_one_weight():
    model = language()
    separate = murni.grad(loss)(nn.untie(model, "head.weight"), 1)
    assert_allclose(murni.grad(loss)(model, 1).embedding.weight, separate.embedding.weight + separate.head.weight, 1e-6)
    result = pickle.loads(pickle.dumps(trained(model, 1)[0]))
    assert result.head.weight is result.embedding.weight and nn.parameter_count(result) == 20
    assert not np.array_equal(result.head.weight, model.head.weight)
    assert not murni.grad(loss)(nn.freeze(model, "embedding"), 1).embedding.weight.any()


def test_ties_are_declared_and_guarded():
    layer = nn.Linear(3, 3, key=KEY)
    twice = nn.Sequential([layer, nn.relu, layer])
    shared = nn.tie(twice, "layers.2", to="layers.0")
    assert (nn.parameter_count(twice), nn.parameter_count(shared)) == (24, 12)
    assert_array_equal(shared(X), twice(X))
    with pytest.raises(ValueError, match="overlaps"):
        nn.tie(shared, "layers.0", to="layers.2")
    with pytest.raises(ValueError, match="shapes"):
        nn.tie(twice, "layers.2.bias", to="layers.0.weight")
    with pytest.raises(ValueError, match="is tied to"):
        nn.replace(language(), "head.weight", jnp.ones((5, 3)))
    with pytest.raises(ValueError, match="undo the tie"):
        nn.replace(language(), "head", nn.Linear(3, 5, key=KEY))
    with pytest.raises(ValueError, match="undo the tie"):
        nn.replace(language(), "embedding", nn.Identity())


def test_one_call_switches_to_inference():
    model = {"net": nn.Sequential([nn.relu, nn.Stack([nn.Dropout(0.5)] * 2)])}
    with pytest.raises(ValueError, match="needs a key"):
        model["net"](X)
    assert_array_equal(nn.inference_mode(model)["net"](X), np.maximum(X, 0))
    assert tree.structure(nn.inference_mode(nn.inference_mode(model), False)) == tree.structure(model)
