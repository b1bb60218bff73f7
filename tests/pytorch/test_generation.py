"""Generation, against transformers. `make pretrained` does the same for pretrained models."""

import json

import numpy as np
import pytest
import torch
from pytorch.language_models import MODELS, PAD, batched, converted, expected, inputs_of

import murni
from murni import nn
from murni.torch import generate


def with_defaults(decoder, **settings):
    own = decoder.settings
    return nn.replace(decoder, "description", json.dumps(own | {"generation": own["generation"] | settings}))


@pytest.mark.parametrize("name", MODELS)
def test_each_prompt_of_a_batch_gets_the_greedy_and_beam_tokens_that_transformers_gives_it_alone(name):
    module, decoder = converted(name)
    prompts = inputs_of(module)
    for settings in ({"max_new_tokens": 12}, {"max_new_tokens": 12, "num_beams": 2}):
        assert generate(decoder, prompts, **settings).tolist() == expected(module, prompts, **settings)


@pytest.mark.parametrize("name", ["Mistral", "T5", "Whisper", "Phi-3 with LongRoPE"])
def test_inside_jit(name):
    module, decoder = converted(name)
    prompts, beams = inputs_of(module), 1 + (name == "T5")
    wanted, mask = expected(module, prompts, max_new_tokens=7, num_beams=beams), None
    if name != "Whisper":
        prompts = np.array(batched(converted("Mistral")[0], prompts, prompts))
        mask = prompts != PAD
    found = murni.jit(lambda d, x, mask: generate(d, x, attention_mask=mask, max_new_tokens=7, num_beams=beams))
    found = np.asarray(found(decoder, prompts, mask))
    assert found[:, : len(wanted[0])].tolist() == wanted and (found[:, len(wanted[0]) :] == PAD).all()


def test_a_count_gives_so_many_greedy_tokens_whatever_the_model_says_and_is_traced_once_for_named_sizes():
    module, decoder = converted("Mistral")
    decoder = with_defaults(decoder, do_sample=True, eos_token_id=list(range(24)), typical_p=0.5, max_length=4)
    prompt = torch.tensor([[5, 9, PAD], [4, 4, 7]])
    wanted = module.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, eos_token_id=None)
    assert generate(decoder, prompt, 12).tolist() == wanted.tolist()
    traces = []
    function = murni.jit(lambda *args: traces.append(1) or generate(*args), static_argnums=2, shapes=(None, "b, n"))
    for length in (7, 10):
        assert function(decoder, wanted[:, :length], 5).tolist() == wanted[:, : length + 5].tolist()
    assert len(traces) == 1
