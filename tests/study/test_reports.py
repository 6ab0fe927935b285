import base64
import csv
import io
import json
import math
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from quantemu.study import Estimate, StudyError, load_report, markdown, save_report
from quantemu.study.page import html_page
from quantemu.study.tables import change, figure, layers_csv, percent, share, summary_csv, with_interval


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html_page(report).decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "srcset", "href")]

    def handle_data(self, data):
        self.text += data


def renamed(report, name):
    rows = [
        row.model_copy(
            update={"scheme": name, "layers": [layer.model_copy(update={"name": name}) for layer in row.layers]}
        )
        for row in report.rows
    ]
    return report.model_copy(update={"model": name, "text": name, "skip": [name], "rows": rows})


def records(content):
    return list(csv.DictReader(io.StringIO(content.decode(), newline="")))


def test_the_files_hold_the_report(report, tmp_path):
    save_report(report, tmp_path)
    assert load_report(tmp_path) == report
    rows, layers = records((tmp_path / "study.csv").read_bytes()), records((tmp_path / "layers.csv").read_bytes())
    assert [float(row["kl_high"]) for row in rows] == [row.kl.high for row in report.rows]
    assert [row["recipe"] for row in rows] == [row.recipe for row in report.rows]
    assert [float(row["sqnr_db"]) for row in layers] == [layer.sqnr_db for row in report.rows for layer in row.layers]


def contains(whole, part):
    if isinstance(part, dict):
        return all(contains(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(contains, whole, part)) if isinstance(part, list) else whole == part


def test_a_version_1_file_opens_whole(tmp_path):
    report = load_report(Path(__file__).with_name("version_1.json"))
    assert [row.label for row in report.rows] == ["w8a8 on Ascend910B"]
    stored = json.loads(Path(__file__).with_name("version_1.json").read_text())
    assert contains(report.model_dump(), stored | {"version": 2})
    assert "not with the deployed calls" in Page(report).text
    assert "96.8% to 96.8%" not in markdown(report)
    save_report(report, tmp_path)
    assert load_report(tmp_path) == report


def test_a_later_version_is_refused(report, tmp_path):
    (tmp_path / "study.json").write_text(json.dumps(report.model_dump() | {"version": 3}))
    with pytest.raises(StudyError, match="it has version 3, but this release reads up to 2"):
        load_report(tmp_path)


def test_only_an_earlier_report_is_replaced(report, tmp_path):
    save_report(report, tmp_path / "ours")
    save_report(renamed(report, "second"), tmp_path / "ours")
    assert load_report(tmp_path / "ours").model == "second"
    with pytest.raises(StudyError, match="holds a report on another model"):
        save_report(report.model_copy(update={"model_sha256": "0"}), tmp_path / "ours")
    (tmp_path / "layers.csv").write_text("mine")
    with pytest.raises(StudyError, match=r"layers\.csv exists and is not part of a study"):
        save_report(report, tmp_path)
    assert (tmp_path / "layers.csv").read_text() == "mine"


def test_the_page_is_self_contained_and_names_stay_text(report):
    name = "<script>alert(1)</script> $\\bad{$ {{ 1 + 1 }}"
    page = Page(renamed(report, name))
    assert "script" not in page.tags
    assert name in page.text
    assert all(row.recipe in page.text for row in report.rows)
    assert len(page.links) == 4  # two plots, each wide and narrow
    for link in page.links:
        picture = ElementTree.fromstring(base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")))
        assert not [element for element in picture.iter() if element.tag.endswith("script")]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+2", "@SUM(A1)", "\t=1", ' =a,"b"\n'])
def test_names_never_become_formulas(report, name):
    assert records(summary_csv(renamed(report, name)))[0]["model"] == f"'{name}"
    assert records(layers_csv(renamed(report, name)))[0]["name"] == f"'{name}"


def test_a_broken_model_still_gives_valid_files(report, tmp_path):
    nan = Estimate(value=math.nan)
    layers = [layer.model_copy(update={"sqnr_db": math.nan, "nonfinite_outputs": 3}) for layer in report.rows[0].layers]
    broken = {"perplexity": math.inf, "perplexity_change": nan, "kl": nan, "layers": layers}
    save_report(report.model_copy(update={"rows": [report.rows[0].model_copy(update=broken)]}), tmp_path)
    json.loads((tmp_path / "study.json").read_text(), parse_constant=pytest.fail)
    assert load_report(tmp_path).rows[0].perplexity == math.inf
    assert "NaN or infinity from transformer.h.0.attn.c_attn on" in Page(load_report(tmp_path)).text


def test_markdown(report):
    table, method, recipes = markdown(report).split("\n\n")
    lines = table.splitlines()
    assert len({(line.count("|"), len(line)) for line in lines}) == 1
    assert lines[3].replace("|", "").split()[:5] == [
        "w8a8",
        "W8A8_DYNAMIC",
        "Ascend950",
        "100%",
        f"{report.rows[0].perplexity:.2f}",
    ]
    assert "5 windows of up to 32" in method
    assert "rough with so few" in method
    assert recipes.splitlines() == [f"- {row.scheme}: {row.recipe}" for row in report.rows]


def test_names_stay_text_in_markdown(report):
    name = r"<b>x</b> ![a](b) w8a8+*.mlp.*=fp8 _a_ __b__ `c` &lt; ~~d~~ C:\.e|f\|g up_proj"
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown(renamed(report, name)))
    parts = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in parts} == {"text"}
    assert sum(name in part.content for part in parts) == 2 * len(report.rows)


def test_figures_are_not_rounded_into_something_else():
    assert [share(value) for value in (0, 1e-9, 0.5, 1 - 1e-9, 1)] == ["0%", "<0.01%", "50.00%", ">99.99%", "100%"]
    assert [figure(value) for value in (0, 0.00012345, 12345.6, math.inf)] == ["0", "0.000123", "12,346", "inf"]
    assert [change(value) for value in (-0.0123, 45.678)] == ["-1.23%", "+4,568%"]
    assert with_interval(Estimate(value=1, low=0.9998, high=1), percent) == ("100.00%", "(99.98% to 100.00%)")
