"""A report as HTML that loads nothing and runs no script. The template escapes all that it is given."""

import functools
import itertools

import jinja2

from mhc_compile import records
from mhc_compile.tools.report import summary
from mhc_compile.tools.report.findings import Findings


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mhc_compile.tools.report", "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(bytes=records.readable_bytes, counted=records.counted, span=records.span)
    return environment.get_template("page.html", globals={"summary": summary, "by_block": _by_block})


def _by_block(chain: list[records.Site]) -> list[list[records.Site]]:
    return [list(sites) for _, sites in itertools.groupby(chain, lambda site: site.block)]


def render(report: Findings, whole: bool) -> str:
    """The whole document, with each pass's diff, or else a fragment for a notebook."""
    return _template().render(report=report, whole=whole)
