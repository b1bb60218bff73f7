"""The page of an explanation, in a real browser."""

import html
import json
import os
import re
import runpy
import shutil
import subprocess

import numpy as np
import pytest

import murni

PROGRAM = """\
import murni.numpy as jnp
def model(x, w):
    product = x @ w  # </script><img src=x onerror="document.title='run'"> <!-- $DATA
    return jnp.tanh(product).sum(axis=1)
"""
# Chooses line 4 and visits every stage, then clicks the product in the trace.
VISIT = """<script>
const one = selector => document.querySelector(selector), all = selector => [...document.querySelectorAll(selector)];
const marked = () => all("#view .marked").map(element => element.textContent).join("\\n");
const seen = {before: marked(), stages: {}, comment: one("[data-line='3']").textContent, images: all("img").length};
one("[data-line='4']").click();
for (const tab of all("[data-stage]")) {
  tab.click();
  const top = one("#view .marked").getBoundingClientRect().top, box = one("#view").getBoundingClientRect();
  seen.stages[tab.dataset.stage] = [marked(), box.top <= top && top < box.bottom];
}
one("[data-stage=trace]").click();
all("#view pre").find(element => element.textContent.includes("dot(")).click();
seen.source = all("#source .marked").map(element => element.dataset.line);
seen.title = document.title;
document.body.replaceChildren(Object.assign(document.createElement("output"), {textContent: JSON.stringify(seen)}));
</script>"""
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture
def explanation(tmp_path):
    (tmp_path / "model.py").write_text(PROGRAM)
    return murni.explain(runpy.run_path(str(tmp_path / "model.py"))["model"], np.ones((512, 64)), np.ones((64, 64)))


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_choosing_a_line_marks_it_in_every_stage(explanation, tmp_path):
    explanation.save(page := tmp_path / "page.html")
    page.write_text(page.read_text() + VISIT)
    options = [*QUIET.split(), "--disable-sync", f"--user-data-dir={tmp_path / 'browser'}", "--window-size=1200,800"]
    options += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, "--headless", *options, "--dump-dom", page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search("<output>(.*)</output>", document, re.DOTALL)[1]))
    assert list(seen["stages"]) == ["summary", *explanation.stages]
    for stage in explanation.stages:
        assert seen["stages"][stage] == ["\n".join(explanation.lines_for(stage, 4)), True]
    assert "model.py:3-4" in seen["stages"]["summary"][0] and "tanh" in seen["stages"]["trace"][0]
    assert (seen["before"], seen["source"], seen["images"]) == ("", ["3"], 0)
    assert seen["comment"] == "3" + PROGRAM.splitlines()[2] and seen["title"].startswith("model(")


def test_the_page_needs_nothing_else_and_a_notebook_gets_it_in_a_frame(explanation):
    page = explanation.html()
    assert not re.search(r"<link|<img|<script src|https?:|@import", page)
    (framed,) = re.fullmatch(
        r'<iframe [^>]*sandbox="allow-scripts"[^>]* srcdoc="([^"]*)"></iframe>', explanation._repr_html_()
    ).groups()
    assert html.unescape(framed) == page
