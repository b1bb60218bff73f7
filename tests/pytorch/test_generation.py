"""Generation, against transformers. `make pretrained` does the same for pretrained models."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from pytorch.language_models import (
    END,
    MODELS,
    PAD,
    PAIR,
    PLAIN,
    PROMPTS,
    TEXT,
    alone,
    batched,
    built,
    converted,
    expected,
    inputs_of,
)

import murni
from murni import nn, random, store
from murni.torch import ConversionError, convert_decoder, generate, stream

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")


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


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 14, "min_length": 8, "eos_token_id": [END, 6, 9, 11], "repetition_penalty": 1.7},
        {"max_length": 300, "eos_token_id": 99, "no_repeat_ngram_size": 3, "forced_eos_token_id": 4},
        {"bad_words_ids": [[8], [3, 6], [6, 6, 6], [END]], "forced_bos_token_id": 7, "begin_suppress_tokens": [6, 9]},
        *(
            {"num_beams": 2, "num_return_sequences": 2, "eos_token_id": [6, 9, 11], "max_length": 24}
            | {"early_stopping": stopping, "length_penalty": penalty}
            for stopping in (True, False, "never")
            for penalty in (-0.5, 2.0)
        ),
        {"num_beams": 2, "repetition_penalty": 2.0, "renormalize_logits": True, "suppress_tokens": [6, 9]},
    ],
    ids=str,
)
def test_settings_mean_what_they_do_in_transformers_from_the_caller_and_from_the_model(settings):
    module, decoder = converted("GPT-2")
    wanted = expected(module, PROMPTS, **settings)
    assert generate(decoder, PROMPTS, **settings).tolist() == wanted
    if "min_length" in settings:
        assert generate(with_defaults(decoder, **settings), PROMPTS).tolist() == wanted


@pytest.mark.parametrize("name", ["GPT-2", "Bart"])
def test_padding_may_stand_anywhere_and_hold_anything(name):
    module, decoder = converted(name)
    rows, mask = alone(module, PROMPTS, max_new_tokens=6), np.zeros((3, 12), int)
    mask[0, :3], mask[1, [0, 1, 2, 4, 5, 6, 7, 9, 10, 11]], mask[2, -1] = 1, 1, 1
    for junk in (-100, PAD):
        ids = np.full((3, 12), junk)
        ids[mask == 1] = [*itertools.chain(*PROMPTS)]
        inputs = transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask if junk < 0 else None})
        kept = rows if name == "Bart" else [[*x, *row[len(own) :]] for x, row, own in zip(ids, rows, PROMPTS)]
        wanted = [row + [PAD] * (max(map(len, kept)) - len(row)) for row in kept]
        assert generate(decoder, inputs, max_new_tokens=6).tolist() == wanted
        assert generate(decoder, **inputs, max_new_tokens=6).tolist() == wanted


@pytest.mark.parametrize("name", ["Llama with dynamic RoPE", "T5"])
def test_new_lengths_counts_and_numbers_compile_nothing(name, monkeypatch):
    module, decoder = converted(name)
    numbers = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "key": random.key(0)}
    generate(decoder, PROMPTS, max_new_tokens=3, min_new_tokens=3, **numbers)
    generate(decoder, PROMPTS, max_new_tokens=3)
    monkeypatch.setattr("murni.transforms.jit.jitted.Jitted._trace", None)
    rng = np.random.default_rng(0)
    for lengths, count in [((1, 1, 1), 1), ((17, 2, 70), 9), ((500, 257, 40), 4)]:  # The last takes two chunks.
        prompts = [rng.integers(3, 24, length).tolist() for length in lengths]
        assert generate(decoder, prompts, max_new_tokens=count).tolist() == expected(
            module, prompts, max_new_tokens=count
        )
        numbers = {"temperature": count, "top_p": 1 / (count + 1), "repetition_penalty": 2, "key": random.key(count)}
        generate(decoder, prompts, max_new_tokens=count, **numbers)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_cache_grows_with_the_text_and_not_with_its_limit(beams, monkeypatch):
    module, decoder = converted("Bloom")
    monkeypatch.setattr("murni.torch._generating.running._LEAST_CACHE", 16)
    settings = {"num_beams": beams, "min_new_tokens": 7, "eos_token_id": list(range(2, 14))}
    settings |= {"no_repeat_ngram_size": 1, "early_stopping": beams > 1}  # So that every text ends.
    found = generate(decoder, PROMPTS, max_new_tokens=2**30, **settings)
    assert found.tolist() == expected(module, PROMPTS, max_new_tokens=50, **settings)


def test_a_stream_gives_the_same_tokens_and_updates_one_cache_in_place(monkeypatch):
    decoder, caches, make = converted("GPT-2")[1], [], murni.torch.Decoder.init_cache
    monkeypatch.setattr(murni.torch.Decoder, "init_cache", lambda *args: caches.append(make(*args)) or caches[-1])
    settings = {"key": random.key(3), "eos_token_id": [END, 6, 9, 11], "max_new_tokens": 90}
    tokens = stream(decoder, PROMPTS, **settings)
    assert not caches
    found = np.stack(list(tokens), 1)
    assert len(caches) == 1 and caches[0][0][0].is_deleted()
    assert found.tolist() == generate(decoder, PROMPTS, **settings)[:, 10:].tolist()
    assert found.shape[1] < 90 and PAD in found[:, -1]


def test_a_step_copies_neither_the_cache_nor_its_shared_heads(capsys):
    decoder = converted("Mistral")[1]
    cache = decoder.init_cache(1, 4096)
    step = murni.jit(lambda decoder, *args: decoder.read(*args), donate_argnums=3)
    report = murni.explain(step, decoder, np.array([[3]]), np.array([5]), cache)
    assert report.peak_bytes < 2 * cache[0][0].nbytes + cache[0][0].nbytes


def test_with_a_key_each_a_prompt_draws_what_it_does_alone():
    decoder, keys = converted("GPT-2")[1], random.split(random.key(1), 3)
    together = generate(decoder, PROMPTS, 8, key=keys)[:, -8:]
    for row in range(3):
        among_others = generate(decoder, [[4], PROMPTS[row], [4] * 15], 8, key=keys[np.array([0, row, 0])])
        assert among_others[1, -8:].tolist() == together[row].tolist()
    assert generate(decoder, PROMPTS, 8, key=keys[0])[0, -8:].tolist() == together[0].tolist()
    assert generate(decoder, PROMPTS, 8, key=keys, temperature=0).tolist() == generate(decoder, PROMPTS, 8).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5},
        {"temperature": 2.0, "top_k": 6, "top_p": 0.8, "repetition_penalty": 1.5},
        {"temperature": 0.7, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
def test_pairs_of_sampled_tokens_have_the_distribution_of_transformers(settings):
    module, decoder = converted("GPT-2")
    prompt, draws = [5, 9, 3], 2000

    def chances(texts):
        options = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
        texts = torch.tensor(texts)
        scores = module.generate(texts, attention_mask=torch.ones_like(texts), **options, **settings).scores
        return scores[0].double().softmax(-1).numpy()

    wanted = draws * (chances([prompt]).T * chances([[*prompt, token] for token in range(24)])).ravel()
    sample = murni.jit(lambda d, key: generate(d, [prompt], 2, key=key, num_return_sequences=draws, **settings))
    pairs = np.asarray(sample(decoder, random.key(0)))[:, 3:]
    found, is_common = np.bincount(24 * pairs[:, 0] + pairs[:, 1], minlength=24 * 24), wanted >= 5
    assert not found[wanted == 0].any() and is_common.sum() >= 8
    groups = [[*x[is_common], *[x[~is_common].sum()] * bool(wanted[~is_common].any())] for x in (found, wanted)]
    assert scipy.stats.chisquare(*groups).pvalue > 0.01


@pytest.mark.parametrize(
    "settings", [{}, {"language": "french"}, {"language": ["en", "<|de|>", "fr"], "task": "translate"}], ids=str
)
def test_whisper_starts_with_its_language_and_task(settings):
    module, decoder = converted("Whisper")
    features = inputs_of(module)
    wanted = module.generate(features, return_dict_in_generate=True, **settings).sequences
    assert generate(decoder, input_features=features, **settings).tolist() == wanted.tolist()


def test_an_encoder_decoder_goes_on_from_given_tokens():
    module, decoder = converted("T5")
    source, start = torch.tensor([[5, 6, 7]] * 3), torch.tensor([[0, 4], [0, 9], [0, 13]])
    wanted = module.generate(source, decoder_input_ids=start, max_new_tokens=5)
    assert generate(decoder, source, decoder_input_ids=start, max_new_tokens=5).tolist() == wanted.tolist()


KEY = random.key(0)


@pytest.mark.parametrize(
    ("name", "call", "error", "message"),
    [
        ("GPT-2", lambda d: generate(d, [[3] * 298], 4), ValueError, "298 tokens and 4 new ones exceed .* 300"),
        ("GPT-2", lambda d: stream(d, [[3] * 400]), ValueError, "400 tokens fills the greatest length, 300"),
        ("GPT-2", lambda d: generate(d, [[3]], 2**40), ValueError, "count must be"),
        ("Bart", lambda d: generate(d, [[3] * 1025]), ValueError, "encoder has 1024 positions"),
        ("GPT-2", lambda d: generate(d, [[3], [4], [24]]), IndexError, "has 24 tokens, and none numbered 24"),
        ("GPT-2", lambda d: generate(d, "Hello"), TypeError, r"tokenizer\(\[text\]\)"),
        ("GPT-2", lambda d: generate(d, [[3], []]), ValueError, "none empty"),
        ("GPT-2", lambda d: generate(d, [3, 4]), ValueError, "list of lists"),
        ("GPT-2", lambda d: generate(d, [[3.0]]), ValueError, r"\[batch, length\] tokens, not float32"),
        ("GPT-2", lambda d: generate(d, [[3], [4]], attention_mask=[[1], [0]]), ValueError, "row 1 .* padding"),
        ("GPT-2", lambda d: generate(d, [[3]], attention_mask=[[1, 1]]), ValueError, "shape of the prompt"),
        ("GPT-2", lambda d: generate(d, [[3, 4], [5]], attention_mask=[[1], [1, 1]]), ValueError, "as long as"),
        ("GPT-2", lambda d: generate(d, [[3]], temperature=0.5), TypeError, "needs a key"),
        ("GPT-2", lambda d: generate(with_defaults(d, do_sample=True), [[3]]), TypeError, "needs a key"),
        ("GPT-2", lambda d: generate(d, [[3]], key=0), TypeError, "murni.random.key"),
        ("GPT-2", lambda d: generate(d, [[3]], key=KEY, top_p=1.5), ValueError, "top_p must be a number from 0 to 1"),
        ("GPT-2", lambda d: generate(d, [[3]], key=KEY, num_beams=2), ValueError, "does not sample"),
        ("GPT-2", lambda d: generate(d, [[3]], temprature=1), TypeError, "Did you mean temperature"),
        ("GPT-2", lambda d: generate(d, [[3]], 3, max_new_tokens=3), TypeError, "both set the length"),
        ("GPT-2", lambda d: generate(d, [[3]], num_return_sequences=2), ValueError, "as many beams"),
        ("GPT-2", lambda d: generate(with_defaults(d, stop_strings=["a"]), [[3]]), ValueError, "stop_strings=None"),
        ("GPT-2", lambda d: stream(d, [[3]], num_beams=2), ValueError, "cannot stream"),
        ("GPT-2", lambda d: murni.jit(generate)(d, np.array([[3]])), TypeError, "Give max_new_tokens"),
        ("GPT-2", lambda d: generate(d.step, [[3]]), TypeError, "convert_decoder"),
        ("T5", lambda d: generate(d, PROMPTS, decoder_input_ids=[[4]] * 3), ValueError, "Put it first"),
        ("Whisper", lambda d: generate(d, np.zeros((3, 4, 12)), language="xx"), ValueError, "one of de, en, fr"),
        ("Whisper", lambda d: generate(d, np.zeros((3, 4, 12)), return_timestamps=True), TypeError, "timestamps"),
        ("Whisper", lambda d: generate(d, np.zeros((3, 4, 30))), ValueError, "reads 12 frames"),
    ],
)
def test_bad_input_is_refused_with_its_line(name, call, error, message):
    with pytest.raises(error, match=f"(?s){message}.*test_generation.py"):
        call(converted(name)[1])


def test_the_models_own_settings_are_read_and_can_be_switched_off():
    module = built("GPT2LMHeadModel", TEXT)
    module.generation_config.update(repetition_penalty=3.0, max_new_tokens=7, sequence_bias=[[[4], 9.0]], own_note=1)
    decoder = convert_decoder(module)
    with pytest.raises(ValueError, match="own setting sequence_bias"):
        generate(decoder, PROMPTS)
    module.generation_config.sequence_bias = None
    assert generate(decoder, PROMPTS, sequence_bias=None).tolist() == expected(module, PROMPTS)


def test_a_model_that_cannot_see_padding_takes_prompts_of_one_length():
    module = built("BartForCausalLM", PAIR)
    decoder = convert_decoder(module)
    assert generate(decoder, [[5, 9], [7, 4]]).tolist() == expected(module, [[5, 9], [7, 4]])
    with pytest.raises(ValueError, match="padding changes the answers"):
        generate(decoder, PROMPTS)


def test_models_that_a_key_value_cache_does_not_serve_are_refused():
    with pytest.raises(ConversionError, match=r"not keys and values.*use_cache=False"):
        convert_decoder(built("MambaForCausalLM", TEXT | {"state_size": 4}))
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        convert_decoder(built("BertModel", PLAIN))
    module = built("GPT2LMHeadModel", TEXT)
    module.transformer.drop.register_forward_hook(lambda _, args, x: x - x.mean(1, keepdim=True))  # It looks ahead.
    with pytest.raises(ConversionError, match=r"logits after 6 tokens are off by"):
        convert_decoder(module)


def test_a_checkpoint_of_a_decoder_from_version_0_1_loads():
    decoder = store.load(Path(__file__).with_name("decoder_0_1.safetensors"), converted("Mistral")[1])
    module = built(*MODELS["Mistral"])
    module.lm_head.weight.data.neg_()  # As in the file.
    assert generate(decoder, PROMPTS).tolist() == expected(module, PROMPTS)
