"""`murni.torch.load` and `save`, on tiny random models in folders, with transformers as the oracle."""

import contextlib
import io
import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import murni
import murni.numpy as jnp
import murni.torch
from murni import nn, optim, random
from murni.cli import main
from murni.torch import ConversionError, _converting, load, save
from murni.torch._pretrained import converting, loading
from murni.torch._tracing import forking
from murni.torch.aten._registry import _OPERATORS

TEXT = {"vocab_size": 24, "hidden_size": 8, "num_attention_heads": 2, "initializer_range": 0.3, "eos_token_id": None}
TEXT |= {"bos_token_id": 0, "pad_token_id": 1}
TOKENS = torch.tensor([[5, 9, 3, 7], [7, 4, 11, 6]])
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])


def made(name, folder, seed=0, shard="1GB", **settings):
    torch.manual_seed(seed)
    cls = getattr(transformers, name)
    module = cls(cls.config_class(**settings)).eval()
    for x in module.parameters():  # So that no two are equal.
        x.data += 0.1 * torch.randn_like(x)
    module.save_pretrained(folder, max_shard_size=shard)
    return module


def gpt2(folder, **options):
    return made("GPT2LMHeadModel", folder, **options, **TEXT | {"hidden_size": 32}, num_hidden_layers=3, n_positions=16)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(found, np.float32), expected.detach().float(), tolerance, tolerance)


def greedy(module, prompt=TOKENS):
    return module.generate(prompt, max_new_tokens=5, do_sample=False).tolist()


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A model that has been loaded once, with a cache of its own that has the machine code too."""
    root = tmp_path_factory.mktemp("load")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MURNI_CACHE_DIR", str(root / "cache"))
        for name, function in list(_OPERATORS.items()):  # Other tests' operators, which a later process has not.
            if not function.__module__.startswith("murni."):
                patch.delitem(_OPERATORS, name)
        module = gpt2(root / "model")
        (root / "model" / "tokenizer.json").write_text('{"made": "by hand"}')
        model = load(root / "model")
        (entry,) = (path for path in (root / "cache").iterdir() if path.read_bytes()[32:34] == b"\x78\x01")
        yield root / "model", module, model, entry


@pytest.fixture
def conversions(first, monkeypatch):
    """The folders that are converted from now on. For the time that it saves, they get the first model's conversion."""
    done, kept = [], first[3].read_bytes()
    conversion = loading.conversions.read(first[3].stem)
    monkeypatch.setattr(converting, "converted", lambda files, _: done.append(files) or (conversion, {}, True))
    monkeypatch.setitem(loading.ORIGINS, type(first[2]), {loading.Origin.of(first[0]): None})
    yield done
    first[3].write_bytes(kept)


def test_one_model_is_called_trained_and_generates(first):
    _, module, model, _ = first
    close(model(TOKENS).logits, module(TOKENS).logits)
    close(model(TOKENS, attention_mask=MASK).logits, module(TOKENS, attention_mask=MASK).logits)
    assert nn.parameter_count(model) == sum(x.numel() for x in module.parameters())
    assert murni.torch.state_dict(model).keys() == module.state_dict().keys()
    assert model.generate(TOKENS, max_new_tokens=5).tolist() == greedy(module)

    training = nn.inference_mode(model, False)
    draws = [training(TOKENS, key=random.key(seed)).logits for seed in (0, 0, 1)]
    assert (draws[0] == draws[1]).all() and not jnp.allclose(draws[0], draws[2])
    gradients = murni.grad(lambda model: -nn.log_softmax(model(TOKENS).logits)[..., 13].mean())(model)
    tuned = nn.inference_mode(optim.apply_updates(model, murni.tree.map(lambda x: -0.3 * x, gradients)), False)
    other = type(module)(module.config).eval()
    other.load_state_dict(murni.torch.state_dict(tuned))
    assert tuned.generate(TOKENS, max_new_tokens=5).tolist() == greedy(other) != greedy(module)


def test_jit_sees_the_state_of_a_part_that_was_put_in(first):
    gain = [1.0]
    model = nn.replace(first[2], "transformer.ln_f", lambda x: x * gain[0])
    logits = murni.jit(lambda model: model(TOKENS.numpy()).logits)
    before, gain[0] = logits(model), 2.0
    assert jnp.allclose(logits(model), 2 * before)


def test_a_later_process_needs_no_pytorch_and_maps_the_weights(first, tmp_path):
    module = gpt2(tmp_path, seed=1, shard="2kB")  # Other weights in other files need no new conversion.
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    program = f"""
import sys
sys.modules.update(torch=None, transformers=None)
import mmap, murni.torch
model = murni.torch.load(sys.argv[1])
for leaf in murni.tree.leaves(model):
    memory = leaf.buffer
    while not isinstance(memory, mmap.mmap):
        memory = memory.base
print(model.generate({TOKENS.tolist()}, max_new_tokens=5).tolist())
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert done.stdout.strip() == str(greedy(module)), done.stderr


def test_a_second_core_changes_nothing(first, monkeypatch):
    """The step is traced in a forked process if there are no threads, and a test runner's are idle."""
    files, sources, here = loading.locate(loading.Origin.of(first[0])), [], []
    trace = _converting.trace_wrapper
    monkeypatch.setattr(_converting, "trace_wrapper", lambda *args: here.append(1) or trace(*args))
    for forks in (True, False):
        monkeypatch.setattr(forking, "_can_fork", lambda forks=forks: forks and sys.platform == "linux")
        sources.append(converting.converted(files, np.dtype("float32"))[0].source)
    assert sources[0] == sources[1] and len(here) == 1 + (sys.platform != "linux")
    assert "for layer, cache_2 in zip(self.h, cache, strict=True)" in sources[0].replace("for h,", "for layer,")


def test_a_donated_model_leaves_its_file_alone(first):
    folder, module, _, _ = first
    murni.jit(lambda model: murni.tree.map(lambda x: x + 1, model), donate_argnums=0)(load(folder))
    close(load(folder)(TOKENS).logits, module(TOKENS).logits)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "writable"])
def test_an_entry_that_cannot_be_trusted_is_made_again(damage, first, conversions):
    folder, _, _, entry = first
    data = entry.read_bytes()
    entry.write_bytes({"truncated": data[:100], "flipped": data[:-9] + b"\0" + data[-8:]}.get(damage, data))
    entry.chmod(0o666 if damage == "writable" else 0o600)
    load(folder), load(folder)
    assert len(conversions) == 1 and entry.read_bytes() == data


@pytest.mark.parametrize("change", ["config", "generation", "version", "operator", "dtype", "spelling"])
def test_the_cache_follows_all_that_a_conversion_depends_on(change, first, conversions, tmp_path, monkeypatch):
    shutil.copytree(first[0], tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    if change == "config":
        edit(config, layer_norm_epsilon=0.1)
    elif change == "generation":
        edit(tmp_path / "generation_config.json", top_k=3)
    elif change == "version":
        monkeypatch.setattr(loading.conversions, "_versions", lambda: ["other"])
    elif change == "operator":
        monkeypatch.setitem(_OPERATORS, "aten.tanh.default", lambda x: x)
    elif change == "spelling":  # As Notepad saves it.
        config.write_text(json.dumps(dict(reversed(json.loads(config.read_text()).items()))), encoding="utf-8-sig")
    load(tmp_path, dtype=torch.float16 if change == "dtype" else jnp.float32)
    assert len(conversions) == (change != "spelling")


def test_a_name_is_fetched_file_by_file_and_then_from_the_disk(first, conversions, monkeypatch):
    folder, module, _, _ = first
    fetched = []

    def download(name, file, revision):
        fetched.append(file)
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args, **_: None)
    load("someone/model")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file, revision: str(folder / file))
    close(load("someone/model")(TOKENS).logits, module(TOKENS).logits)
    assert fetched == ["config.json", "generation_config.json", "model.safetensors"] and not conversions


def test_renamed_keys_and_a_head_that_is_stored_twice(first, tmp_path):
    """Older checkpoints have no prefix. transformers ties a stored head only if it equals the embedding."""
    shutil.copytree(first[0], tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "config.json", n_layer=1)
    stored = safetensors.torch.load_file(first[0] / "model.safetensors")
    stored = {key.removeprefix("transformer."): x for key, x in stored.items() if ".h." not in key or ".h.0" in key}
    for factor in (1, -1):
        (tmp_path / "model.safetensors").unlink()
        safetensors.torch.save_file(
            stored | {"lm_head.weight": factor * stored["wte.weight"]}, tmp_path / "model.safetensors"
        )
        module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
        close(load(tmp_path)(TOKENS).logits, module(TOKENS).logits)


def test_experts_that_transformers_joins_and_half_precision(first, tmp_path, monkeypatch):
    settings = {"num_hidden_layers": 1, "num_key_value_heads": 1, "intermediate_size": 8, "num_local_experts": 3}
    module = made("MixtralModel", tmp_path / "in", **TEXT, **settings)
    assert any("experts.2.w3" in key for key in safetensors.torch.load_file(tmp_path / "in" / "model.safetensors"))
    load(tmp_path / "in", dtype="bfloat16")
    monkeypatch.setattr(loading, "_with_transformers", None)
    model = load(tmp_path / "in", dtype="bfloat16")
    expected = module.bfloat16().state_dict()
    assert all(x.equal(expected[name]) for name, x in murni.torch.state_dict(model).items())
    assert model(TOKENS).last_hidden_state.dtype == jnp.bfloat16
    save(model, tmp_path / "out")
    found = transformers.AutoModel.from_pretrained(tmp_path / "out", use_kernels=False).state_dict()
    assert all(x.dtype == torch.bfloat16 and x.equal(expected[name]) for name, x in found.items())


def test_experts_that_are_equal_are_not_taken_for_one_another(first, tmp_path):
    settings = {"num_hidden_layers": 1, "num_key_value_heads": 1, "intermediate_size": 8, "num_local_experts": 2}
    module = made("MixtralModel", tmp_path / "trained", **TEXT, **settings)
    expected = {name: x.clone() for name, x in module.state_dict().items()}
    module.layers[0].mlp.experts.down_proj.data.fill_(1)
    module.save_pretrained(tmp_path / "new")
    load(tmp_path / "new")
    assert all(x.equal(expected[name]) for name, x in murni.torch.state_dict(load(tmp_path / "trained")).items())


def test_an_encoder_decoder_is_ported_with_its_cache(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    module = made("T5ForConditionalGeneration", tmp_path / "in", vocab_size=24, eos_token_id=None, **sizes)
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["port", str(tmp_path / "in"), "--out", str(tmp_path / "out")]) == 0
    model = runpy.run_path(str(tmp_path / "out" / "model.py"))["load"]()
    assert nn.parameter_count(model) == sum(x.numel() for x in module.parameters())
    assert model.generate(TOKENS, max_new_tokens=5).tolist() == greedy(module)


def test_a_classifier_of_images_is_saved_with_its_statistics_and_a_new_head(first, tmp_path):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    module, x = made("ResNetForImageClassification", tmp_path / "in", **sizes), torch.randn(2, 3, 16, 16)
    model = load(tmp_path / "in")
    close(model(x).logits, module(x).logits)
    assert not hasattr(model, "generate")

    model = nn.replace(model, "classifier.1", nn.Linear(4, 5, key=random.key(0)))
    model, state = nn.init_state(nn.inference_mode(model, False))
    state = model(x, state=state)[1]
    with pytest.raises(ConversionError, match=r"classifier.1.weight is \[5, 4\] and not \[2, 4\].*num_labels"):
        save(model, tmp_path / "out", state=state)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in"]
    save(model, tmp_path / "out", state=state, num_labels=5)
    saved = type(module).from_pretrained(tmp_path / "out", use_kernels=False)
    close(nn.inference_mode(murni.torch.with_state(model, state))(x).logits, saved(x).logits)


def test_adapted_and_quantised_models_generate_and_are_saved(first, conversions, tmp_path):
    folder, module, model, _ = first
    adapted = nn.lora(
        nn.quantize(model, "**.mlp.c_proj", bits=8, group_size=16), "**.c_attn", rank=2, key=random.key(0)
    )
    adapted = optim.apply_updates(adapted, murni.tree.map(lambda x: x * 0 + 0.3, adapted))
    save(adapted, tmp_path / "tuned")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", use_kernels=False)
    close(adapted(TOKENS).logits, saved(TOKENS).logits, 1e-3)
    assert adapted.generate(TOKENS, max_new_tokens=5).tolist() == greedy(saved) != greedy(module)
    assert (tmp_path / "tuned" / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert saved.lm_head.weight is saved.transformer.wte.weight
    torch.testing.assert_close(murni.torch.state_dict(adapted), dict(saved.state_dict()), rtol=0, atol=0)
    gradient = murni.grad(lambda model: model.transformer.h[0].attn.c_attn.weight.sum())(adapted)
    with pytest.raises(ValueError, match="gradient of a model with adapters"):
        murni.torch.state_dict(gradient)
    report = murni.torch.verify(saved, nn.unfreeze(nn.merge(adapted)), (TOKENS,), tolerance=1e-3)
    assert report, str(report)
    assert murni.torch.verify(saved, adapted, (TOKENS,), tolerance=1e-3).first_drift[1] == "gradient"  # It is frozen.


def test_a_head_that_was_untied_stays_so(first, conversions, tmp_path):
    model = nn.modify(nn.untie(first[2], "lm_head.weight"), "lm_head.weight", lambda x: -x)
    save(model, tmp_path / "out")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", use_kernels=False)
    close(model(TOKENS).logits, saved(TOKENS).logits)


def test_saving_over_the_files_that_a_model_maps(first, conversions, tmp_path, monkeypatch):
    module = gpt2(tmp_path, seed=2, shard="2kB")
    (tmp_path / "notes.txt").write_text("mine")
    model = load(tmp_path)
    tuned, before = murni.tree.map(lambda x: x / 2, model), {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(tuned, tmp_path)
    with pytest.raises(ConversionError, match=r"tokenizers differ.*like="):
        save(tuned, tmp_path, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "The disk is full")))
        save(tuned, tmp_path, overwrite=True, like=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    save(tuned, tmp_path, overwrite=True, like=tmp_path)
    names = ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    close(model(TOKENS).logits, module(TOKENS).logits)
    close(tuned(TOKENS).logits, type(module).from_pretrained(tmp_path, use_kernels=False)(TOKENS).logits)


REMOTE = {"auto_map": {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}}
REFUSALS = {
    "remote code": ({"model_type": "mine", **REMOTE}, "no model_type 'mine'.*no remote code"),
    "remote class": ({"architectures": ["Mine"], **REMOTE}, "Mine, which transformers lacks.*no remote code"),
    "quantised": ({"quantization_config": {"quant_method": "gptq"}}, "quantised.*nn.quantize"),
    "other sizes": ({"vocab_size": 25}, r"wte.weight is \[24, 32\] and not \[25, 32\]"),
    "more layers": ({"n_layer": 4}, "no weights for transformer.h.3"),
    "pickled": (None, "pickled. Murni unpickles nothing"),
    "truncated": (None, "model.safetensors is damaged: it is truncated"),
    "no JSON": (None, "config.json cannot be read as JSON"),
    "shard elsewhere": (None, "names the file '../model.safetensors', which is not beside it"),
}


@pytest.mark.parametrize("fault", REFUSALS)
def test_refusals(fault, first, tmp_path):
    folder, (changes, message) = shutil.copytree(first[0], tmp_path / "model"), REFUSALS[fault]
    weights = folder / "model.safetensors"
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / "config.json", **changes or {})
    if fault == "pickled":
        weights.rename(folder / "pytorch_model.bin")
    elif fault == "truncated":
        weights.write_bytes(weights.read_bytes()[:-5])
    elif fault == "no JSON":
        (folder / "config.json").write_text("{")
    elif fault == "shard elsewhere":
        weights.rename(tmp_path / weights.name)
        (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../model.safetensors"}}')
    with pytest.raises(ConversionError, match=f"(?s){message}.*test_load.py"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_ask_for_kernels_from_the_hub(first):
    config = json.loads((first[0] / "config.json").read_text()) | {"_attn_implementation": "someone/kernel"}
    assert converting.modules.configs(config | {"attn_implementation": "a/b"}, None)[0]._attn_implementation is None


def test_a_model_and_every_operator_that_it_may_hold_can_be_pickled(first):
    close(pickle.loads(pickle.dumps(first[2]))(TOKENS).logits, first[1](TOKENS).logits)
    assert [name for name, x in murni.torch.aten.BUILT_IN.items() if pickle.loads(pickle.dumps(x)) is not x] == []
