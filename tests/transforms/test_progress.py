"""`progress=True` shows a loop's steps on standard error, and changes no result."""

import io
import re
import sys

import numpy as np
import pytest

import murni
from murni import lax
from murni import numpy as jnp
from murni.transforms.control import progress


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    return lambda: re.findall(r"^(.*): +\d+%\|.*\| (\d+/\d+) ", capsys.readouterr().err, re.MULTILINE)


def counted(label, total):
    return [(label, f"{done}/{total}") for done in range(1, total + 1)]


def decay(x, progress=True, reverse=False):
    return lax.scan(lambda c, k: (jnp.sin(c * k), c), x, jnp.arange(1.0, 4), reverse=reverse, progress=progress)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, murni.jit, murni.disable_jit()], ids=["eager", "jit", "no jit"])
def test_every_run_counts_its_steps(shown, wrap):
    function = wrap(decay)
    for _ in range(2):
        np.testing.assert_allclose(function(1.0), decay(1.0, False), 1e-6)
        assert shown() == counted("scan", 3)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_batched_gradient_has_one_bar_for_each_pass(shown, reverse):
    def slopes(progress):
        return murni.jit(murni.vmap(murni.grad(lambda x: decay(x, progress, reverse))))(jnp.arange(3.0))

    np.testing.assert_allclose(slopes("{ode}"), slopes(False), 1e-6)
    assert shown() == counted("{ode}", 3) + counted("{ode}, backward", 3)


def test_traced_bounds_show_the_longest_example(shown):
    function = murni.vmap(lambda n: lax.fori_loop(2, n, lambda i, x: x + i, 0, progress=True))
    assert murni.jit(function)(jnp.array([6, 4, 0])).tolist() == [14, 5, 0]
    assert shown() == counted("fori_loop", 4)


def test_a_long_loop_seldom_leaves_compiled_code(shown):
    assert lax.fori_loop(0, 10**6, lambda i, x: x + 1, 0, progress=True) == 10**6
    lines = shown()
    assert len(lines) <= 1002 and lines[-1] == ("fori_loop", "1000000/1000000")


def test_a_terminal_gets_one_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    decay(1.0)
    assert re.fullmatch(r"\rscan: .* 1/3 .*\rscan: 100%\|#+\| 3/3 .*\n", sys.stderr.getvalue())


def test_a_bad_option_is_refused():
    with pytest.raises(TypeError, match="True, False or a label"):
        decay(1.0, 10)
