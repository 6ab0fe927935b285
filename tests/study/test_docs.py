import re
import shutil
from pathlib import Path

import pytest
from support.deployed import quantize_folder, save_msmodelslim
from support.study import save_model, tiny

from quantemu.study import SCHEMES


def page(name):
    return (Path(__file__).parents[2] / "docs" / name).read_text(encoding="utf-8")


def test_the_tables_of_schemes_are_current():
    def listing(chips):
        return ", ".join(chips).replace("Ascend", "")

    rows = re.findall(
        r"^\| `([\w-]+)` \| ((?:910B|950)[^|]*) \| (?:`(\w+)` .*\|(.*)\|$)?", page("schemes.md"), re.MULTILINE
    )
    assert {name: (chips, method, experts.strip()) for name, chips, method, experts in rows} == {
        name: (listing(scheme.chips), scheme.method.name, listing(scheme.method.expert_chips))
        for name, scheme in SCHEMES.items()
    }


@pytest.mark.slow
def test_the_examples_run(gpt2_folder, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(gpt2_folder, "distilbert/distilgpt2")
    shutil.copy(text_file, "book.txt")
    original = save_model(tiny("qwen3"), tmp_path / "qwen3")
    save_msmodelslim(original, tmp_path / "qwen3-w8a8", *quantize_folder(original, lambda layer: "W8A8"))
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page("studies.md") + page("checkpoints.md"), re.DOTALL)), names)
    assert [layer.status for layer in names["mixed"].rows[0].layers].count("skipped") == 1
    assert names["swap"].emulated_share == 1
