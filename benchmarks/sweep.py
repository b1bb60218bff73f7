#!/usr/bin/env python3
"""Time single operations, jitted, beside the fastest of NumPy, JAX and PyTorch, and check their answers.

    sweep.py murni=.venv/bin/python jax=.venv/bin/python numpy=.venv/bin/python torch=.venv/bin/python [--only dot,sort]

A contender is NAME=PYTHON. NAME is murni, numpy or torch, or starts with jax. Each has one process.
The reference for an answer is the first of NumPy, JAX and PyTorch that has the operation.
Exit status 1: an answer differs, a contender failed, or a ratio is below --each.
"""

import argparse
import statistics
import sys
import tempfile
import traceback
from pathlib import Path

import measuring
import numpy as np
from sweep_cases import CASES, torch

TOLERANCE = {"float32": 1e-4, "float64": 1e-12, "bfloat16": 1e-2}


def family(contender):
    return contender if contender in ("numpy", "torch") else "jax"


def prepare(contender, case):
    """A call that does the operation and waits for it."""
    if contender == "numpy":
        args = [x.astype(case.dtype) if x.dtype.kind == "f" else x for x in case.arrays()]
        return lambda: case.numpy(*args)
    if contender == "torch":
        args = [
            torch.tensor(x, dtype=getattr(torch, case.dtype) if x.dtype.kind == "f" else None) for x in case.arrays()
        ]
        return lambda: case.torch(*args)
    jax = measuring.import_jax(contender)
    step, args = case()
    compiled = jax.jit(step)
    return lambda: jax.block_until_ready(compiled(*args))


def flat(answer):
    """All the arrays of an answer in NumPy, bfloat16 as float32."""
    if isinstance(answer, tuple | list):
        return [array for part in answer for array in flat(part)]
    if hasattr(answer, "detach"):
        answer = answer.detach().float() if "bfloat16" in str(answer.dtype) else answer.detach()
        return [answer.numpy()]
    return [np.asarray(answer, np.float32 if "bfloat16" in str(answer.dtype) else None)]


def measure(contender, names, seconds, folder):
    """Milliseconds by case, None where it failed. The answers are left in `folder`."""
    times = {}
    for name in (name for name in names if getattr(CASES[name], family(contender))):
        try:
            call = prepare(contender, CASES[name])
            np.savez(Path(folder, f"{contender}-{name}"), *flat(call()))
            times[name] = 1e3 * measuring.median_seconds(call, seconds)
        except Exception:
            print(f"{name}: {contender} failed: {traceback.format_exc()[-400:]}", file=sys.stderr)
            times[name] = None
    return times


def agree(ours, reference, tolerance):
    """Same shapes; floats within the tolerance in norm, integers exactly."""
    return ours.files == reference.files and all(
        a.shape == b.shape
        and (np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) if b.dtype.kind == "f" else (a == b).all())
        for a, b in zip(ours.values(), reference.values())
    )


def dissenters(name, ran, folder):
    """The contenders whose answer is not the reference's."""
    case = CASES[name]
    compared = [c for c in ran if not case.random or family(c) == "jax"]
    compared.sort(key=lambda c: (c == "murni", ("numpy", "jax", "torch").index(family(c))))
    answers = [np.load(Path(folder, f"{c}-{name}.npz")) for c in compared]
    return [c for c, answer in zip(compared[1:], answers[1:]) if not agree(answer, answers[0], TOLERANCE[case.dtype])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measuring.add_contenders(parser)
    parser.add_argument("--only", default="", help="parts of case names, separated by commas")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each case and contender")
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns, and the best time counts")
    parser.add_argument("--each", type=float, default=0, help="required ratio to the fastest peer on every case")
    options = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in options.only.split(","))]
    if not names:
        parser.error(f"no case's name contains {options.only}")
    ratios, sound = {}, True
    with tempfile.TemporaryDirectory() as folder:
        times = {c: {} for c, _ in options.contenders}
        for c, python in options.contenders * options.rounds:
            for name, ms in measuring.ask(python, __file__, c, names, options.seconds, folder).items():
                best = times[c].get(name, ms)
                times[c][name] = ms and best and min(ms, best)
        print("ms".ljust(26), *(c.rjust(9) for c in times), " against the fastest peer")
        for name in names:
            row = {c: times[c][name] for c in times if name in times[c]}
            ran = {c: ms for c, ms in row.items() if ms}
            notes = [f"{c} FAILED" for c in row if c not in ran] + [
                f"{c} DIFFERS" for c in dissenters(name, ran, folder)
            ]
            sound &= not notes
            if "murni" in ran and len(ran) > 1:
                ratios[name] = min(ms for c, ms in ran.items() if c != "murni") / ran["murni"]
                notes.insert(0, f"{ratios[name]:6.2f}x")
            print(name.ljust(26), *(f"{ran[c]:9.3f}" if c in ran else "-".rjust(9) for c in times), *notes)
    if ratios:
        worst = ", ".join(f"{name} {ratios[name]:.2f}x" for name in sorted(ratios, key=ratios.get)[:5])
        print(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f}x; worst: {worst}")
    return int(not sound or min(ratios.values(), default=0) < options.each)


if __name__ == "__main__":
    measuring.run(main, measure)
