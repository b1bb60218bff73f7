"""`murni port` writes code that a person would keep, that runs without PyTorch, and nothing else."""

import ast
import contextlib
import io
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_tensors

import murni.torch
from murni import nn, random
from murni.cli import main

SPEC = Path(__file__).with_name("ported.py")
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_port(tmp_path):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["port", f"{SPEC}:factory", "--out", str(tmp_path / "out")]) == 0
    file = tmp_path / "out" / "model.py"
    assert "agree with PyTorch" in printed.getvalue()
    assert sorted(path.name for path in file.parent.iterdir()) == ["model.py", "weights.safetensors"]

    source = file.read_text()
    classes = [node.name for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    assert len(classes) == 3 and {"Block", "Net"} < set(classes)
    for text in ("for layer in self.blocks:", "nn.LayerNorm(4)", "for _ in range(3)", "update * self.factor"):
        assert text in source
    assert "SystemExit" not in {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    for words in (["check", "--isolated"], ["check", "--config", PYPROJECT], ["format", "--check"]):
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *words, "--no-cache", file], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout

    original, ported = runpy.run_path(str(SPEC)), runpy.run_path(str(file))
    module, model = original["factory"]()[0], ported["load"]()
    assert {"blocks.3.mlp.0.weight", "embedding.weight"} < set(load_file(file.with_name("weights.safetensors")))
    module.load_state_dict(murni.torch.state_dict(model))
    tokens, mask = torch.randint(7, (3, 5)), torch.rand(3, 5)
    found, expected = model(tokens, mask=mask), module(tokens, mask)
    np.testing.assert_allclose(found.scores, expected.scores.detach(), 1e-4, 1e-4)
    assert found.extras["text"] == original["HOSTILE"] and original["HOSTILE"] in found.extras
    assert nn.parameter_count(ported["build"](random.key(0))) == nn.parameter_count(model)


def test_a_folder_that_version_0_1_wrote_still_runs():
    folder = Path(__file__).with_name("port_0_1")
    model, x = runpy.run_path(str(folder / "model.py"))["load"](), torch.linspace(-2, 2, 12).reshape(4, 3)
    module = runpy.run_path(str(SPEC))["Clamped"]().eval()
    module.load_state_dict(load_tensors(folder / "weights.safetensors"))
    np.testing.assert_allclose(murni.jit(model)(x), module(x).detach(), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"{SPEC}:unfaithful", "The first to drift is 1"),
        (f"{SPEC}:not_a_pair", "must return (module, args)"),
        (f"{SPEC}:too_few", "does not fit its module"),
        (f"{SPEC}:missing", "has no function called 'missing'"),
        (f"{SPEC}", "Name the function"),
        ("nowhere.py:factory", "There is no file"),
        ("NOWHERE.PY:factory", "There is no file"),
    ],
)
def test_a_failure_writes_nothing(spec, message, tmp_path, capsys):
    assert main(["port", spec, "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_files_are_replaced_only_when_told_and_only_on_success(tmp_path, capsys):
    (tmp_path / "model.py").write_text("mine")
    assert main(["port", f"{SPEC}:factory", "--out", str(tmp_path)]) == 1
    assert "--force" in capsys.readouterr().err
    assert main(["port", f"{SPEC}:unfaithful", "--out", str(tmp_path), "--force"]) == 1
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.py", "mine")]

    module, x = torch.nn.Bilinear(2, 2, 2), torch.ones(3, 2)
    assert murni.torch.port(module, (x, 2 * x), out=tmp_path, overwrite=True, fills={"input2": 1})
    model = runpy.run_path(str(tmp_path / "model.py"))["load"]()
    np.testing.assert_allclose(model(x), module(x, x).detach(), 1e-5, 1e-6)
