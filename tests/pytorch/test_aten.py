"""Every ATen operator against PyTorch, in value, dtype and gradient."""

import importlib
import inspect
import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats
import torch
from pytorch.aten_cases import (
    CASES,
    bfloat16,
    compare,
    f,
    fixed,
    to_murni,
    to_torch,
    torch_operator,
)

import murni
import murni.numpy as jnp
from murni.errors import ConcretizationTypeError
from murni.torch import aten
from murni.torch.aten import _registry

for family in ("elementwise", "layers", "structure"):
    importlib.import_module(f"pytorch.aten_cases.{family}")

BUILT_IN = [name for name in aten.names() if aten.lookup(name).__module__.startswith(aten.__name__)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sorted(CASES))
def test_operator(name):
    for args, kwargs in CASES[name]:
        if "empty" in name:  # PyTorch leaves the values unset.
            compare(name, args, kwargs, outputs=lambda results: [results[0][:0], len(results[0])])
        elif "linalg_eigh" in name:  # The signs of the vectors are arbitrary.
            compare(name, args, kwargs, outputs=lambda results: [results[0], results[1] ** 2])
        elif "embedding_bag" in name or "._ctc_loss" in name:  # What else it fills depends on its choice of kernel.
            compare(name, args, kwargs, outputs=lambda results: results[:1])
        else:
            compare(name, args, kwargs)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_types_with_numbers_that_they_cannot_hold(dtype):
    """Every operator that takes a tensor and then a number or another tensor, element by element."""
    x, count = np.float32([0, 1e-3, -1, 0.1, 1000, 30000, -60000]).astype(dtype), 0
    for name in BUILT_IN:
        operator = torch_operator(name)
        kinds = [str(argument.type) for argument in operator._schema.arguments][:2]
        if torch.Tag.pointwise not in operator.tags or kinds not in (["Tensor", "number"], ["Tensor", "Tensor"]):
            continue
        for number in (7e4, -1e9, 0.1):
            args = x, np.array(number, np.float32) if kinds[1] == "Tensor" else number
            try:
                expected = operator(*map(to_torch, args))
            except RuntimeError:  # It needs integers, more arguments or a number that fits.
                continue
            found, count = to_torch(np.asarray(aten.lookup(name)(*map(to_murni, args)))), count + 1
            # bfloat16 moves 0.1 by just under 1e-4, and only some releases round softshrink's number.
            torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-4, equal_nan=True, msg=f"{name} {number}")
    assert count > 100


@pytest.mark.parametrize("name", [name for name in BUILT_IN if "upsample" in name and name.endswith(".vec")])
def test_fractional_scales(name):
    """Values only: where a factor leaves a size as it is or doubles it, PyTorch's gradient fits another function."""
    rank = int(re.search(r"(\d)d", name)[1])
    for shape, factor in itertools.product([(7, 9, 3), (70, 9, 3), (9, 121, 2)], (1.003, 1.1, 2.004, 2.1, 0.7)):
        for corners in [[]] if "nearest" in name else [[False], [True]]:
            compare(name, (fixed(f(1, 2, *shape[:rank])), None, *corners, [factor] * rank), {})


def test_a_matrix_that_is_not_positive_definite():
    matrices = np.float32([np.diag(signs) + 0.01 for signs in itertools.product([1, -1], repeat=5)])
    for transform in (lambda function: function, murni.jit):
        found = transform(aten.linalg_cholesky_ex)(jnp.asarray(matrices))[1]
        np.testing.assert_array_equal(found, torch.linalg.cholesky_ex(to_torch(matrices)).info.numpy(), strict=True)
        with pytest.raises(murni.CheckError, match="not positive definite"):
            transform(aten.linalg_cholesky)(jnp.asarray(matrices))


def test_the_core_set_is_covered():
    schemas = [name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    names = [f"aten.{packet}.{overload or 'default'}" for packet, _, overload in schemas]
    core = {name for name in names if torch.Tag.core in torch_operator(name).tags}
    assert len(core) > 150
    assert core - set(aten.names()) == set()


def test_every_operator_has_a_case():
    assert set(BUILT_IN) - set(CASES) - set(DRAWS) == set()


def test_operators_are_attributes_and_take_their_schemas_arguments():
    """Keyword-only arguments must be taken by name, and the others at least by position."""
    for name in BUILT_IN:
        function, arguments = aten.lookup(name), torch_operator(name)._schema.arguments
        assert getattr(aten, function.__name__) is function
        placement = {"device", "layout", "memory_format", "pin_memory"}
        positional = [argument for argument in arguments if not argument.kwarg_only]
        named = {argument.name: None for argument in arguments if argument.kwarg_only}
        signature = inspect.signature(function, follow_wrapped=False)
        signature.bind(*positional, **named)
        signature, own = inspect.signature(function), {key: None for key in named if key not in placement}
        signature.bind(*positional, **own)
        required = [argument for argument in positional if not argument.has_default_value()]
        signature.bind(*required, **own)
        for argument in arguments:
            default = getattr(signature.parameters.get(argument.name), "default", None)
            if isinstance(argument.default_value, int | float) and default is not None:
                assert default == argument.default_value, (name, argument.name)


COMPLEX_HALVES = (torch.complex32, getattr(torch, "bcomplex32", None))  # Murni has no such types.


@pytest.mark.parametrize("name", ["add.Tensor", "div.Tensor", "where.self"])
def test_promotion(name):
    kinds = [np.bool_, np.uint8, np.int8, np.int64, np.float16, bfloat16, np.float32, np.float64, np.complex64]
    tensors = [np.ones(shape, kind) for kind in kinds for shape in ((), (1,))]
    for x, y in itertools.product(tensors, tensors + [True, 2, 0.5] * (name != "where.self")):
        args = [np.array(True)] * (name == "where.self") + [x, y]
        if torch.result_type(to_torch(x), to_torch(y)) not in COMPLEX_HALVES:
            expected = torch_operator(f"aten.{name}")(*map(to_torch, args)).dtype
            assert to_torch(aten.lookup(f"aten.{name}")(*map(to_murni, args)).dtype) == expected, (x, y)


UNBOUNDED = {"aten.repeat_interleave.self_Tensor", "aten.bincount.default", "aten.one_hot.default"}
SELECTING = re.compile(r"nonzero(_numpy)?\.|argwhere|where\.default|masked_select|unique|_pack")


def test_operators_trace():
    """Only those whose shapes depend on data without a bound need values."""
    for name, cases in CASES.items():
        args, kwargs = murni.tree.map(to_murni, cases[0])
        leaves, skeleton = murni.tree.flatten((args, kwargs))

        def call(*arrays, name=name, leaves=leaves, skeleton=skeleton):
            given = iter(arrays)
            filled = [next(given) if isinstance(x, murni.Array) else x for x in leaves]
            positional, named = murni.tree.unflatten(skeleton, filled)
            return aten.lookup(name)(*positional, **named)

        arrays = [x for x in leaves if isinstance(x, murni.Array)]
        if name in UNBOUNDED:
            with pytest.raises(ConcretizationTypeError, match=r"Pass (output_size|minlength|num_classes)="):
                murni.eval_shape(call, *arrays)
        elif SELECTING.search(name):
            for found, eager in zip(*(murni.tree.leaves(g(*arrays)) for g in (murni.jit(call), call)), strict=True):
                np.testing.assert_allclose(found, eager, 1e-5, 1e-6, err_msg=name, strict=True)
        else:
            traced, eager = murni.tree.leaves(murni.eval_shape(call, *arrays)), murni.tree.leaves(call(*arrays))
            assert [np.shape(x) for x in traced] == [np.shape(x) for x in eager], name


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("scaled_dot_product_attention.default", 2),
        ("scaled_dot_product_attention.default", 5),
        ("_native_batch_norm_legit_functional.default", 1),
        ("conv_transpose2d.input", 0),
        ("max_pool2d_with_indices.default", 2),
        ("upsample_bilinear2d.vec", 0),
        ("cross_entropy_loss.default", 6),
        ("index_put.default", 5),
        ("embedding.default", 1),
        ("lstm.input", 0),
    ],
)
def test_compiled(name, number):
    compare(f"aten.{name}", *CASES[f"aten.{name}"][number], transform=murni.jit)


def test_item_serves_in_compiled_arithmetic():
    scaled = murni.jit(lambda x, factor: aten.mul(x, aten.item(factor)))(jnp.ones((), np.float16), jnp.array([2.5]))
    assert (scaled.dtype, float(scaled)) == (np.float16, 2.5)


MANY = np.zeros(4000, np.float32)
DRAWS = {
    "aten.rand.default": ([4000],),
    "aten.randn.default": ([4000],),
    "aten.rand_like.default": (MANY,),
    "aten.randn_like.default": (MANY,),
    "aten.randint.default": (7, [4000]),
    "aten.randint.low": (-3, 2, [4000]),
    "aten.randperm.default": (4000,),
    "aten.bernoulli.default": (MANY + 0.2,),
    "aten.bernoulli.p": (MANY, 0.7),
    "aten.uniform.default": (MANY, -2.0, 3.0),
    "aten.exponential.default": (MANY, 2.0),
    "aten.normal_functional.default": (MANY, 1.0, 3.0),
    "aten.normal.Tensor_Tensor": (MANY + 1, MANY + 2),
    "aten.normal.Tensor_float": (MANY + 1, 2.0),
    "aten.normal.float_Tensor": (1.0, MANY + 2),
    "aten.multinomial.default": (MANY[:, None] + np.float32([1, 0, 5, 2]), 2),
    "aten.dropout.default": (MANY + 3, 0.25, True),
    "aten.feature_dropout.default": (MANY.reshape(50, 80, 1) + np.float32([1, 2]), 0.25, True),
    "aten.scaled_dot_product_attention.default": (np.ones((4000, 2), np.float32), f(3, 2), f(3, 2), None, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(name):
    function, args = aten.lookup(name), list(map(to_murni, DRAWS[name]))
    torch.manual_seed(0)
    expected, found = torch_operator(name)(*map(to_torch, DRAWS[name])).numpy(), function(*args, key=KEY)
    assert function.needs_key
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    ours, theirs = (np.round(np.ravel(x), 3) for x in (np.asarray(found), expected))
    assert scipy.stats.ks_2samp(ours, theirs).statistic < 0.05
    assert not np.array_equal(found, function(*args, key=murni.random.key(1)))
    with pytest.raises(ValueError, match="Pass a key"):
        function(*args)


def test_multinomial_with_replacement():
    drawn = aten.multinomial(jnp.array([[1.0, 0, 3], [0, 2, 0]]), 2000, True, key=KEY)
    np.testing.assert_allclose(aten.one_hot(drawn, 3).mean(1), [[0.25, 0, 0.75], [0, 1, 0]], atol=0.04)


def test_dropout_gradient_follows_its_mask():
    x = jnp.ones((4, 5, 6))
    result, kept = aten.native_dropout(x, 0.5, True, key=KEY)
    np.testing.assert_array_equal(result, 2 * kept)
    np.testing.assert_array_equal(murni.grad(lambda x: aten.dropout(x, 0.5, True, key=KEY).sum())(x), result)
    channels = aten.feature_dropout(x, 0.5, True, key=KEY)
    np.testing.assert_array_equal(channels.min(-1), channels.max(-1))


def test_recurrent_dropout_acts_between_layers():
    (x, state, parameters, *_), _ = murni.tree.map(to_murni, CASES["aten.gru.input"][1])
    plain, dropped = (aten.gru(x, state, parameters, True, 2, p, True, True, True, key=KEY)[1] for p in (0.0, 0.5))
    np.testing.assert_array_equal(plain[:2], dropped[:2])
    assert not np.allclose(plain[2:], dropped[2:])


TABLE, KEY = jnp.ones((3, 2)), murni.random.key(0)


@pytest.mark.parametrize("transform", [lambda function: function, murni.jit])
@pytest.mark.parametrize(
    "function",
    [
        lambda i: aten.embedding(TABLE, i),
        lambda i: aten.gather(TABLE, 0, i[:, None]),
        lambda i: aten.scatter_value(TABLE, 0, i[:, None], 1),
        lambda i: aten.cross_entropy_loss(TABLE.T, i),
        lambda i: aten.one_hot(i, 3),
    ],
)
def test_positions_out_of_range_raise(function, transform):
    for position in (-1, 3):
        with pytest.raises(IndexError):
            transform(function)(jnp.array([0, position]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: aten.batch_norm(TABLE, None, None, *TABLE[:2], True, 0.1, 1e-5), NotImplementedError, "functional"),
        (lambda: aten.gelu(TABLE, approximate="fast"), ValueError, "must be one of"),
        (lambda: aten.layer_norm(TABLE, [3]), ValueError, "must end in"),
        (lambda: aten.pad(TABLE, [2, 0], "reflect"), ValueError, "must be shorter"),
        (lambda: aten.narrow(TABLE, 0, 2, 2), IndexError, "has no 2 elements"),
        (lambda: aten.as_strided(TABLE, [4], [2]), ValueError, "reads element 6"),
        (lambda: aten.conv1d(TABLE, jnp.ones((1, 3, 4))), ValueError, "larger than"),
        (lambda: aten.mean(jnp.arange(3)), TypeError, "floating"),
        (lambda: aten.upsample_linear1d(jnp.ones((1, 1, 2), np.uint8), [4], False), NotImplementedError, "floats"),
        (lambda: aten.index_put(TABLE, [TABLE > 0], jnp.ones(4)), murni.CheckError, "selects 6 places"),
        (lambda: aten.masked_scatter(TABLE, TABLE > 0, jnp.ones(4)), murni.CheckError, "only 4 elements"),
        (lambda: aten.multinomial(-TABLE, 1, key=KEY), murni.CheckError, "not negative"),
        (lambda: aten.remainder(jnp.arange(3), 0), murni.CheckError, "divided by zero"),
        (lambda: murni.jit(aten.floor_divide)(jnp.arange(3), jnp.arange(3)), murni.CheckError, "divided by zero"),
        (lambda: aten.zeros([2], dtpye=np.int32), TypeError, "dtpye"),
        (lambda: aten.register("relu", abs), ValueError, "names no operator"),
        (lambda: aten.register("mine::thing", 3), TypeError, "needs a function"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_registering(monkeypatch):
    monkeypatch.setattr(_registry, "_OPERATORS", dict(_registry._OPERATORS))
    assert aten.lookup("mine.double.default") is None

    @aten.register("mine::double")
    def double(x):
        return 2 * x

    assert aten.lookup("mine.double.default") is double
    assert "mine.double.default" in aten.names()
    aten.register(torch.ops.aten.relu.default, double)
    assert aten.lookup("aten.relu.default") is double
    assert aten.relu is not double


def test_it_runs_without_pytorch():
    program = "import sys; sys.modules['torch'] = None; from murni.torch.aten import arange; print(arange(3).sum())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "3\n"
