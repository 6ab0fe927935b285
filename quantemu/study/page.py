"""A report as one HTML page that loads nothing else."""

import base64
import math
from itertools import pairwise

import jinja2

from quantemu.study import plots, tables
from quantemu.study.records import Report
from quantemu.study.summary import by_sqnr, difference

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
        by_sqnr=by_sqnr,
        accuracy_plot=lambda narrow: _address(plots.accuracy_plot(rows, narrow)),
        sqnr_plot=lambda narrow: _address(plots.sqnr_plot([row for row in rows if by_sqnr(row.layers)], narrow)),
        keeping_plot=lambda found: lambda narrow: _address(plots.keeping_plot(found, narrow)),
    )
    return page.encode()


def _address(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
