"""The release of JAX that the alias reports."""

import sys

import pytest

from murni.compat import _release


@pytest.mark.parametrize(
    ("installed", "python", "reported"),
    [
        ("0.10.2", (3, 13), (0, 10, 2)),
        ("0.11.1", (3, 13), (0, 11, 1)),
        ("0.12.0.dev20260101", (3, 12), (0, 12, 0)),
        ("0.4.38", (3, 13), _release.OLDEST),
        ("9.0.0", (3, 13), _release.NEWEST),
        (None, (3, 11), _release.OLDEST),
        (None, (3, 12), _release.NEWEST),
    ],
)
def test_it_is_the_nearest_to_the_installed_one_or_else_goes_by_python(installed, python, reported, tmp_path):
    if installed:
        (tmp_path / f"jax-{installed}.dist-info").mkdir()
        (tmp_path / f"jax-{installed}.dist-info" / "METADATA").write_text(f"Name: jax\nVersion: {installed}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        patch.setattr(sys, "version_info", python)
        found = _release._release()
    assert found == reported
