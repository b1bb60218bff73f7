"""Pytrees, against JAX's."""

import collections
import dataclasses
import functools
import operator
import pickle

import jax
import numpy as np
import pytest

import murni
from murni import tree, tree_util
from murni.flatten_util import ravel_pytree

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Layer:
    weight: object
    name: str = tree.static(default="dense")


@dataclasses.dataclass
class Plain:
    items: list

    def tree_flatten(self):
        return self.items, "data"

    @classmethod
    def tree_unflatten(cls, data, children):
        return cls(list(children))


@dataclasses.dataclass
class Keyed:
    value: object

    def tree_flatten_with_keys(self):
        return [("custom", self.value)], None

    @classmethod
    def tree_unflatten(cls, data, children):
        return cls(*children)


@dataclasses.dataclass(frozen=True)
class Options:
    size: object


for library in (jax, murni):
    library.tree_util.register_dataclass(Layer)
    library.tree_util.register_pytree_node_class(Plain)
    library.tree_util.register_pytree_with_keys_class(Keyed)
    library.tree_util.register_static(Options)

TREE = {
    "z": [1, (2, None), {}],
    "a": Point(3, collections.OrderedDict(b=4, a=5)),
    "m": collections.defaultdict(list, b=6, a=7),
    "n": (Layer(8), Plain([9, 10]), Keyed(11), Options(12)),
}


def is_point(node):
    return isinstance(node, Point)


def paths(m, pairs, **options):
    return [(m.tree_util.keystr(path, **options), leaf) for path, leaf in pairs]


USES = {
    "leaves": lambda m: (m.tree.leaves(TREE), m.tree.leaves(TREE, is_point), m.tree.leaves(None, lambda x: x is None)),
    "round trip": lambda m: m.tree.unflatten(*m.tree.flatten(TREE)[::-1]),
    "map": lambda m: m.tree.map(lambda a, b: (a, b), [1, (2,)], [TREE, (None,)]),
    "paths": lambda m: paths(m, m.tree.leaves_with_path(TREE)),
    "simple paths": lambda m: paths(m, m.tree.flatten_with_path(TREE, is_point)[0], simple=True, separator="/"),
    "leaves by path": lambda m: paths(m, m.tree.leaves_with_path(TREE, lambda path, _: len(path) == 2, True)),
    "map_with_path": lambda m: m.tree.map_with_path(lambda path, a, b: len(path) + a * b, TREE, TREE),
    "reduce": lambda m: (m.tree.reduce(operator.sub, TREE), m.tree.reduce(operator.sub, [], 5)),
    "reduce_associative": lambda m: m.tree.reduce_associative(operator.add, list("abcde")),
    "all": lambda m: (m.tree.all(TREE), m.tree.all([1, [0]]), m.tree_util.all_leaves([1, None])),
    "broadcast": lambda m: m.tree.broadcast((1, None), ({"a": 0, "b": [0, 0]}, None)),
    "transpose": lambda m: m.tree.transpose(m.tree.structure([0, 0]), None, [Point(1, 2), Point(3, 4)]),
    "counts": lambda m: [(s.num_leaves, s.num_nodes) for s in m.tree.structure(TREE).children()],
    "text": lambda m: str(m.tree_util.treedef_tuple(map(m.tree.structure, [{"a": [1, None]}, (2,)]))),
    "childless": lambda m: [m.tree_util.treedef_is_leaf(m.tree.structure(x)) for x in (1, None, [], [1])],
    "one level": lambda m: [list(m.tree_util.flatten_one_level(x)[0]) for x in (TREE, TREE["a"])],
    "Partial": lambda m: m.tree.map(abs, m.tree_util.Partial(functools.partial(sorted, [1, 2]), reverse=-1))(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_matches_jax(use):
    assert use(murni) == use(jax)


def test_structures_compare_hash_and_pickle():
    structure = tree.structure(TREE)
    assert {structure: 1}[pickle.loads(pickle.dumps(structure))] == 1
    assert structure == tree.flatten_with_path(TREE)[1]
    different = [[0], (0,), {"a": 0}, {"b": 0}, Layer(0), Layer(0, "other"), Options(1), Options(1.0), Options(True)]
    assert len(set(map(tree.structure, different))) == len(different)


def test_a_partial_function_passes_through_transformations():
    scaled = tree_util.Partial(functools.partial(lambda a, b, c: a * b * c, 2.0), 3.0)
    assert tree.leaves(scaled) == [3]
    assert murni.jit(murni.grad(lambda f: f(5.0)))(scaled).args == (10,)


def test_an_unravel_function_does_not_retrace_and_checks_its_vector():
    (flat, unravel), (_, same) = (ravel_pytree({"w": np.ones((2, 2)), "n": 3, "f": "text"}) for _ in range(2))
    assert {unravel: 1}[same] == 1
    assert murni.jit(lambda f, x: f(x))(unravel, flat)["f"] == "text"
    with pytest.raises(TypeError, match=r"float32\[5\]"):
        unravel(flat[1:])


REFUSED = {
    "another key": (lambda: tree.map(max, [{"a": 1}], [{"b": 1}]), r"differ at \[0\]"),
    "another length": (lambda: tree.map(max, {"a": [1]}, {"a": [1, 2]}), r"\['a'\]: expected 1 items"),
    "too few leaves": (lambda: tree.unflatten(tree.structure([1, 2]), [1]), "needs 2 leaves"),
    "unsortable keys": (lambda: tree.leaves({1: 0, "a": 0}), "sortable"),
    "a second registration": (lambda: tree_util.register_dataclass(Layer), "already"),
    "a forgotten field": (lambda: tree_util.register_dataclass(Layer, ["weight"], []), "each field"),
}


@pytest.mark.parametrize(("call", "words"), REFUSED.values(), ids=REFUSED)
def test_bad_input_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()
