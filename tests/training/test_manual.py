"""The code in docs/training.md runs."""

import pathlib
import re


def test_the_manual_runs(tmp_path, monkeypatch):
    manual = pathlib.Path(__file__).parents[2] / "docs" / "training.md"
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)), names)
    assert names["value"] < 0.2 and names["restored"]["step"] == 100
    assert sorted(names["report"].mismatched) == ["mlp.layers.1.bias", "mlp.layers.1.weight"]
