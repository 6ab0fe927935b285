import re
import shutil
from pathlib import Path

from quantemu.study import SCHEMES

PAGE = (Path(__file__).parents[2] / "docs" / "studies.md").read_text(encoding="utf-8")


def test_the_table_of_schemes_is_current():
    listed = dict(re.findall(r"^\| `([\w-]+)` \| ((?:910B|950)[^|]*) \|", PAGE, re.MULTILINE))
    assert listed == {name: ", ".join(scheme.chips).replace("Ascend", "") for name, scheme in SCHEMES.items()}


def test_the_examples_run(gpt2_folder, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(gpt2_folder, "distilbert/distilgpt2")
    shutil.copy(text_file, "book.txt")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    assert [layer.status for layer in names["mixed"].rows[0].layers].count("skipped") == 3
    assert names["swap"].emulated_share == 1
