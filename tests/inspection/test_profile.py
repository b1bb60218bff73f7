"""`profile`: what it counts, and its trace. How long anything takes is not asserted."""

import itertools
import json

import numpy as np
import pytest

import murni
from murni import lax
from murni import numpy as jnp
from murni.inspection import _peaks, _profile


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(_profile, "_MAX_CALLS", 2)
    monkeypatch.setattr(_peaks, "_STREAMED_BYTES", 8 << 20)
    monkeypatch.setattr(_peaks, "_SECONDS", 0)


def relax(x, w, steps):
    x = x @ w
    x = lax.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, jnp.sin(s[1][::-1, ::-1])), (0, x))[1]
    return lax.cond(steps < 0, lambda: jnp.cumsum(x, 0), lambda: x)


PRODUCT, LOOP = (relax.__code__.co_firstlineno + n for n in (1, 2))
ARGUMENTS = np.ones((200, 64)), np.ones((64, 64))


def test_time_and_work_by_kernel_and_by_line(capsys):
    found = murni.profile(relax, *ARGUMENTS, 7)
    lines = {source.line: line for line in found.lines for source in line.sources}
    assert (lines[PRODUCT].flops, lines[LOOP].flops) == (2 * 200 * 64 * 64, 7 * 200 * 64)
    assert not any("reduction" in kernel.name for kernel in found.kernels)  # That branch never ran.
    assert sum(line.seconds for line in found.lines) == pytest.approx(sum(k.seconds for k in found.kernels))
    assert min(found.seconds, lines[PRODUCT].seconds, found.peak_flops, found.peak_bytes) > 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("GFLOP/s", "GB/s", "of peak", f"test_profile.py:{PRODUCT}", "x = x @ w"))


def test_a_kernel_that_holds_a_while_loop_claims_no_rate():
    def settle(x):
        return lax.while_loop(lambda x: x > 0.1, jnp.sin, x)

    slowest = murni.profile(murni.vmap(settle), np.ones(4096)).kernels[0]
    assert slowest.seconds > 0 and (slowest.runs, slowest.flops) == (1, 0)


@pytest.mark.parametrize("room", [1000, 10])
def test_the_trace_has_each_run_in_order_or_says_how_many_it_lacks(tmp_path, monkeypatch, room):
    monkeypatch.setattr(_profile, "_EVENTS", room)
    found = murni.profile(relax, *ARGUMENTS, 20)
    found.save(tmp_path / "trace.json")
    call, *runs = (e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X")
    assert len(runs) + call["args"]["kernel runs left out"] == sum(kernel.runs for kernel in found.kernels)
    assert len(runs) == min(room, sum(kernel.runs for kernel in found.kernels))
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(runs))
    assert runs[-1]["ts"] + runs[-1]["dur"] <= call["dur"] + 1e-6


def test_static_and_donated_arguments_and_modules():
    x = jnp.ones(1000) * 2
    step = murni.jit(lambda x, name: getattr(jnp, name)(x), static_argnums=1, donate_argnums=0)
    assert murni.profile(step, x, "exp").kernels[0].flops == 1000 and x.tolist() == [2] * 1000
    layer = murni.nn.Linear(1000, 30, use_bias=False, key=murni.random.key(0))
    assert sum(kernel.flops for kernel in murni.profile(layer, x).kernels) == 60_000
    assert murni.profile(lambda: None).kernels == []


def test_shapes_are_refused_and_errors_pass():
    with pytest.raises(TypeError, match="needs real arrays"):
        murni.profile(jnp.sin, murni.ShapeDtypeStruct((3,), np.float32))
    with pytest.raises(IndexError, match="index 5"):
        murni.profile(lambda x, i: x[i], jnp.ones(3), 5)
