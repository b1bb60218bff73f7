"""Every pair of choices in the matrix. `make soak` runs the whole product."""

import itertools

import numpy as np
import pytest
from combinations import matrix, models
from combinations.workers import outcomes

import murni
import murni.numpy as jnp


@pytest.fixture(scope="module")
def cases():
    return matrix.pairwise()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    matrix.prepare(folder := tmp_path_factory.mktemp("matrix"), models.MODELS)
    return folder


def test_every_pair_of_choices_is_covered(cases):
    for first, second in itertools.combinations(range(len(matrix.CHOICES)), 2):
        wanted = set(itertools.product(matrix.CHOICES[first], matrix.CHOICES[second]))
        assert {(case[first], case[second]) for case in cases} == wanted


@pytest.mark.parametrize("runtime", matrix.CHOICES.runtime)
def test_combinations_equal_jax(runtime, cases, folder):
    own = [case for case in cases if case.runtime == runtime]
    problems = dict(outcomes(runtime, own, folder))
    assert problems == dict.fromkeys(own), "\n".join(f"{case}: {text}" for case, text in problems.items() if text)


def test_the_converted_model_equals_pytorch():
    import torch

    model, _, *batch = models.cast(models.problem("converted"), jnp.float64)
    value, gradient = murni.value_and_grad(matrix.loss)(model, *batch)
    module, (x, labels) = models.torch_module(), (torch.tensor(np.asarray(x)) for x in batch)
    expected = torch.nn.functional.cross_entropy(module(x), labels.long())
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), rel=1e-12)
    found = murni.torch.state_dict(gradient)
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(found[name], weight.grad, rtol=0, atol=1e-12)
