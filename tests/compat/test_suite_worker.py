"""The conformance runner counts as a pass nothing but a pass."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

WORKER = Path(__file__).parents[2] / "conformance" / "suite_worker.py"
TESTS = """
import os, unittest, pytest
def test_dies(): os._exit(3)
def test_spins():
    while True: pass
def test_skips(): pytest.skip("no")
@pytest.mark.parametrize("x", [object(), None])
def test_both(x): assert x
class Case(unittest.TestCase):
    def test_in_part(self):
        with self.subTest(): self.fail()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="The runner forks.")
def test_every_chosen_test_gets_its_outcome(tmp_path):
    (tmp_path / "a_test.py").write_text(TESTS)
    (tmp_path / "b_test.py").write_text("import no_such_module")
    outcomes = {"test_skips": "skip", "test_both[0]": "pass"}
    outcomes |= dict.fromkeys(["test_dies", "test_spins", "test_both[1]", "Case::test_in_part", "test_absent"], "fail")
    expected = {f"a_test.py::{name}": outcome for name, outcome in outcomes.items()}
    groups = [list(expected), ["b_test.py::test"]]
    job = {"log": "log", "config": os.devnull, "preload": [], "limit": 1, "groups": groups}
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, WORKER], input=json.dumps(job), text=True, cwd=tmp_path, env=env, check=True)
    records = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert {record["name"]: record["outcome"] for record in records} == expected | {"b_test.py::test": "fail"}
