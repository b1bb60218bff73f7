"""The code in the manual runs, and its listings are what the compiler gives."""

import pathlib
import re

import pytest

import murni
from murni.compiler import pipeline
from murni.compiler.closing import close
from murni.compiler.cpu.printing import format_steps
from murni.compiler.cpu.target import describe
from murni.runtime.loader import Processor

ROOT = pathlib.Path(__file__).parents[1]
AVX_512 = describe(Processor("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512f,+avx512vl,+avx512bw,+avx512dq,+fma"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)\n```", (ROOT / page).read_text(), re.DOTALL)


def run(page):
    names = {"__name__": __name__}
    exec("\n".join(blocks(page, "python")), names)
    return names


def listings():
    shapes = (murni.ShapeDtypeStruct(shape, "float32") for shape in [(512, 64), (64, 64)])
    traced, stages = murni.make_jaxpr(run("docs/compiler.md")["layer"])(*shapes), {}
    pipeline.translate(close(traced.graph).graph, 0, (), AVX_512, lambda text: None, stages.__setitem__)
    return [str(traced), format_steps(stages["form kernels"].steps)]


@pytest.mark.parametrize("page", ["README.md", "docs/semantics.md"])
def test_code_runs(page):
    assert "murni" in run(page)


def test_listings_are_true():
    assert blocks("docs/compiler.md", "text") == listings()
