"""A report as one HTML page that loads nothing else."""

import base64
import math
from itertools import pairwise

import jinja2

from quantemu.study import plots, tables
from quantemu.study.records import Report
from quantemu.study.summary import difference, worst_first

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("quantemu.study", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def html_page(report: Report) -> bytes:
    rows = sorted(report.rows, key=lambda row: math.inf if math.isnan(row.kl.value) else row.kl.value)
    page = _TEMPLATES.get_template("page.html").render(
        report=report,
        rows=rows,
        steps=[(row, better, difference(row, better)) for better, row in pairwise(rows)],
        tables=tables,
        worst_first=worst_first,
        accuracy_plot=base64.b64encode(plots.accuracy_plot(rows)).decode(),
        sqnr_plot=base64.b64encode(plots.sqnr_plot(rows)).decode(),
    )
    return page.encode()
