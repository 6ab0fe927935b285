"""The operators' pages are current, and their examples run."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import quantemu
from quantemu import aclnn

DOCS = Path(__file__).parents[1] / "docs"
WITH_EXAMPLES = ["api", "aclnn", "numerics", "manual-differences", "grouped", "swiglu", "quantizers", "preparation"]


def text_of(page):
    return (DOCS / f"{page}.md").read_text(encoding="utf-8")


@pytest.fixture
def no_chip(monkeypatch):
    monkeypatch.delenv("QUANTEMU_SOC", raising=False)
    yield
    quantemu.set_soc(None)


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("no_chip")
@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), f"the examples of {page}.md", "exec"), {})


def test_the_generated_tables_are_current_and_all_shown():
    generator = runpy.run_path(str(DOCS / "generate.py"))
    text = "".join(path.read_text(encoding="utf-8") for path in DOCS.glob("*.md"))
    assert generator["refreshed"](text) == text, "run python docs/generate.py"
    assert [name for name in generator["TABLES"] if f"<!-- {name} -->" not in text] == []


def test_the_stubs_are_current():
    generator = runpy.run_path(str(DOCS / "generate.py"))
    assert generator["STUBS"].read_text(encoding="utf-8") == generator["stubs"](), "run python docs/generate.py"


def test_every_public_function_and_option_is_named():
    text = "".join(map(text_of, WITH_EXAMPLES))
    functions = [name for name in quantemu.__all__ if inspect.isroutine(getattr(quantemu, name))]
    operators = [re.sub(r"(V\d)?(GetWorkspaceSize)?$", "", name) for name in dir(aclnn) if name.startswith("aclnn")]
    names = {*functions, *operators, *quantemu.get_options()._fields} - {"aclnnStatus"}
    assert {name for name in names if name not in text} == set()
    index = Path(__file__).parents[1].joinpath("docs", "api.md").read_text(encoding="utf-8")
    assert {name for name in functions if f"`{name}`" not in index} == set()
