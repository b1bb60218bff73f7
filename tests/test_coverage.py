"""The table covers JAX's main modules, and docs/coverage.md says so truly."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from table import families

from murni.compat._release import OLDEST

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "conformance" / "coverage.py")))
pytestmark = pytest.mark.skipif(jax.__version_info__ != OLDEST, reason=f"The names are those of JAX {OLDEST}.")


@pytest.mark.parametrize("module", script.MAIN)
def test_95_percent_of_the_public_functions_exist_and_have_a_case(module):
    found = script.survey(families())[module]
    assert len(found.tested) >= 0.95 * found.total, (found.untested, found.missing)


def test_the_page_is_current():
    assert script.PAGE.read_text() == script.page(script.survey(families())), "Run conformance/coverage.py."
