"""The code in the pages on inspection and on JAX's traps runs."""

import pytest
from test_docs import run


@pytest.mark.parametrize("page", ["docs/inspecting.md", "docs/from-jax.md"])
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "murni" in run(page)
