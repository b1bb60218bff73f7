"""The code in docs/from-pytorch.md runs."""

import pathlib
import re


def test_the_guide_runs():
    guide = pathlib.Path(__file__).parents[2] / "docs" / "from-pytorch.md"
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", guide.read_text(), re.DOTALL)), names)
    assert names["report"] and names["module"][1].num_batches_tracked == 3
