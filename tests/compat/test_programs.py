"""Programs that are written for JAX give JAX's results through the alias."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PROGRAMS = Path(__file__).with_name("programs")
ALIAS = ["-m", "murni", "run", "--jax"]


def run(*words):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("program", sorted(path.name for path in PROGRAMS.glob("with_*.py")))
def test_a_program_gives_the_results_of_jax(program, tmp_path):
    def record(launcher):
        run(*launcher, PROGRAMS / "record.py", PROGRAMS / program, tmp_path / "results")
        return pickle.loads((tmp_path / "results").read_bytes())

    (our_module, ours), (their_module, theirs) = record(ALIAS), record([])
    assert our_module.startswith("murni") and their_module.startswith("jax")
    errors = [f"{name}: {result}" for name, result in [*theirs.items(), *ours.items()] if isinstance(result, str)]
    assert not errors, "\n".join(errors)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert expected and [(x.shape, x.dtype) for x in ours[name]] == [(x.shape, x.dtype) for x in expected], name
        for found, leaf in zip(ours[name], expected):
            if leaf.dtype.kind == "f":
                np.testing.assert_allclose(found, leaf, 1e-4, 1e-5, err_msg=name)
            else:
                np.testing.assert_array_equal(found, leaf, err_msg=name)


def test_the_corner_cases_have_their_known_answers():
    assert run(*ALIAS, PROGRAMS / "corners.py") == "21 right\n"


def test_names_that_only_let_libraries_import_raise_when_used():
    assert run(*ALIAS, PROGRAMS / "refusals.py") == "refused\n"
